#include "cli/run/output_file.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <utility>

namespace tensorcall::cli {

// O_NONBLOCK on the descriptor that was inherited would affect the shell too. A pipe or a socket needs none:
// when it is writable, it takes PIPE_BUF bytes at once. A terminal makes no such promise.
OutputFile::OutputFile(int fd) : fd_(fd), is_terminal_(isatty(fd) == 1) {
  if (!is_terminal_) return;
  const std::string path = "/proc/self/fd/" + std::to_string(fd);
  const int own = open(path.c_str(), O_WRONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
  if (own >= 0) fd_ = reopened_.emplace(own).get();
}

void OutputFile::append(Writer& writer, std::string_view text) {
  while (!text.empty() && error_ == 0) {
    const auto end = std::ranges::find_if(text, [](char each) { return each == '\n' || each == '\r'; });
    const std::string_view piece(text.begin(), end == text.end() ? end : end + 1);
    append_piece(writer, piece);
    text.remove_prefix(piece.size());
  }
}

// Only the piece's last character can be a line feed or a carriage return. After the latter, a progress bar
// is drawn over its label, so that comes again.
void OutputFile::append_piece(Writer& writer, std::string_view piece) {
  const bool was_in_line = std::exchange(writer.is_in_line, piece.back() != '\n');
  if (owner_ != &writer) {
    if (piece == "\n" && was_in_line) return;
    if (owner_ != nullptr) queue_ += '\n';
    queue_ += writer.label;
  } else if (needs_label_ && piece != "\n" && piece != "\r") {
    queue_ += writer.label;
  }
  queue_ += piece;
  needs_label_ = piece.back() == '\r';
  owner_ = writer.is_in_line ? &writer : nullptr;
}

void OutputFile::end_line(Writer& writer) {
  if (writer.is_in_line) append(writer, "\n");
}

void OutputFile::flush() {
  for (pollfd file{fd_, POLLOUT}; queued() != 0 && poll(&file, 1, 0) > 0;) {
    std::string_view chunk = std::string_view(queue_).substr(written_, PIPE_BUF);
    // Another program's writes to the same pipe then fall between lines.
    if (const std::size_t end = chunk.rfind('\n'); end != std::string_view::npos)
      chunk = chunk.substr(0, end + 1);
    const ssize_t size = write(fd_, chunk.data(), chunk.size());
    if (size < 0 && (errno == EAGAIN || errno == EINTR)) break;
    if (size < 0) error_ = errno;
    written_ += size < 0 ? queued() : static_cast<std::size_t>(size);
  }
  if (written_ >= queued()) queue_.erase(0, std::exchange(written_, 0));
}

}  // namespace tensorcall::cli
