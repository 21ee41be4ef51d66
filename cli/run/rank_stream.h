// The launcher's end of a pipe to which a rank writes. It holds text back until its line is whole.
#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "cli/run/output_file.h"
#include "cli/run/system.h"

namespace tensorcall::cli {

class RankStream {
 public:
  using Clock = std::chrono::steady_clock;

  // Takes over `pipe`, which must not block.
  RankStream(int pipe, int rank, std::string label, OutputFile& file);
  RankStream(const RankStream&) = delete;
  RankStream& operator=(const RankStream&) = delete;
  // Passes on an unfinished last line, and ends it.
  ~RankStream();

  // Reads once. Returns whether there was anything.
  bool read();
  // Reads what has been written so far, however far behind the file is.
  void drain();

  // When an unfinished line is to be shown all the same, as a prompt or a progress bar must be.
  std::optional<Clock::time_point> due() const noexcept { return due_; }
  void show_unfinished_line();

  int descriptor() const noexcept { return pipe_.get(); }
  int rank() const noexcept { return rank_; }
  const OutputFile& file() const noexcept { return file_; }
  // Whether all its writers have gone, or the file has.
  bool has_ended() const noexcept { return is_at_end_ || file_.error() != 0; }

 private:
  const Descriptor pipe_;
  const int rank_;
  OutputFile& file_;
  OutputFile::Writer writer_;
  std::string held_;
  std::optional<Clock::time_point> due_;
  bool follows_carriage_return_ = false;
  bool is_at_end_ = false;
};

}  // namespace tensorcall::cli
