// The launcher's standard output or error, which the ranks' lines share. It never blocks, so that the
// launcher can stop a job whose output nobody reads.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "cli/run/system.h"

namespace tensorcall::cli {

class OutputFile {
 public:
  // One rank's stream, or the launcher's messages.
  struct Writer {
    std::string label;
    // Whether its last line is unfinished, though another writer may have ended that since.
    bool is_in_line = false;
  };

  explicit OutputFile(int fd);

  // Queues the text, with the label at the start of each line. Ends another writer's unfinished line first.
  void append(Writer& writer, std::string_view text);
  // Ends the writer's unfinished line. Call it before the writer is destroyed.
  void end_line(Writer& writer);
  // Writes as much as the file takes without waiting.
  void flush();

  int descriptor() const noexcept { return fd_; }
  bool is_terminal() const noexcept { return is_terminal_; }
  std::size_t queued() const noexcept { return queue_.size() - written_; }
  // The errno of a write that has failed, or 0. All later text is dropped.
  int error() const noexcept { return error_; }

 private:
  void append_piece(Writer& writer, std::string_view piece);

  int fd_;
  const bool is_terminal_;
  std::optional<Descriptor> reopened_;
  std::string queue_;
  std::size_t written_ = 0;
  // Whose line is unfinished.
  const Writer* owner_ = nullptr;
  bool needs_label_ = true;
  int error_ = 0;
};

}  // namespace tensorcall::cli
