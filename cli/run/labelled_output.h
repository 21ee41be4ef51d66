// Passes the ranks' output on line by line, with the rank in front of each. For the launcher's only thread.
#pragma once

#include <sys/resource.h>

#include <list>
#include <optional>
#include <string_view>

#include "cli/run/output_file.h"
#include "cli/run/rank_stream.h"
#include "cli/run/system.h"

namespace tensorcall::cli {

class LabelledOutput {
 public:
  using Clock = RankStream::Clock;

  // The ends that a rank writes to. The launcher drops them once it has forked.
  class Pipes {
   public:
    Pipes(LabelledOutput& output, int rank);

    // In the rank's process: makes them its standard output and error.
    void install() const noexcept;

   private:
    const rlimit& descriptor_limit_;
    const Descriptor output_;
    std::optional<Descriptor> errors_;
  };

  // Make it before any descriptor is opened, since that could take the number of a closed standard stream.
  explicit LabelledOutput(int ranks);

  // Queues a line of the launcher's own for standard error.
  void report(std::string_view line);
  // Waits until there is output to move, `descriptor` is readable or the deadline has passed, and moves it.
  void relay(int descriptor, Clock::time_point deadline);
  // Takes the last words of a rank that has ended, so that they come before the report on it.
  void drain(int rank);
  // Takes what has been written so far, and closes the pipes.
  void close();

  bool is_flushed() const noexcept;
  // The errno with which output was lost, or 0. A reader that has stopped, as `head` does, is no error.
  int error() const noexcept;

 private:
  // Returns the end to write to.
  int open_pipe(int rank, OutputFile& file);
  void close_ended_streams();

  const rlimit descriptor_limit_;
  const std::size_t label_width_;
  // Standard output and then standard error, or only one if they are the same file. Each rank then has a
  // single pipe, which keeps its lines in their order.
  std::list<OutputFile> files_;
  OutputFile::Writer launcher_;
  std::list<RankStream> streams_;
};

}  // namespace tensorcall::cli
