#include "cli/run/rank_stream.h"

#include <unistd.h>

#include <array>
#include <string_view>
#include <utility>

namespace tensorcall::cli {
namespace {

constexpr std::size_t kReadBytes = std::size_t{64} << 10;
// What a program can enlarge a pipe to, by default.
constexpr std::size_t kLargestPipe = std::size_t{1} << 20;
// A longer line is passed on as it comes. Making the other ranks wait for its end could deadlock the job.
constexpr std::size_t kLongestHeldLine = std::size_t{16} << 20;
// Python's `print` writes a line in several parts, which this is long enough to join.
constexpr std::chrono::milliseconds kUnfinishedLineDelay{100};

}  // namespace

RankStream::RankStream(int pipe, int rank, std::string label, OutputFile& file)
    : pipe_(pipe), rank_(rank), file_(file), writer_{std::move(label)} {}

RankStream::~RankStream() {
  show_unfinished_line();
  file_.end_line(writer_);
}

bool RankStream::read() {
  std::array<char, kReadBytes> bytes;
  const ssize_t size = ::read(pipe_.get(), bytes.data(), bytes.size());
  if (size <= 0) {
    is_at_end_ = size == 0 || (errno != EAGAIN && errno != EINTR);
    return false;
  }
  std::string_view text(bytes.data(), static_cast<std::size_t>(size));
  if (const std::size_t last = text.find_last_of("\r\n"); last != std::string_view::npos) {
    held_ += text.substr(0, last + 1);
    show_unfinished_line();
    follows_carriage_return_ = text[last] == '\r';
    text.remove_prefix(last + 1);
  }
  held_ += text;
  if (held_.size() > kLongestHeldLine) show_unfinished_line();
  if (!held_.empty() && !due_ && (file_.is_terminal() || follows_carriage_return_))
    due_ = Clock::now() + kUnfinishedLineDelay;
  return true;
}

// It is bounded, since a child of the rank may go on writing. The last read finds the end of the pipe.
void RankStream::drain() {
  for (std::size_t reads = 0; reads <= kLargestPipe / kReadBytes && read();) ++reads;
}

void RankStream::show_unfinished_line() {
  file_.append(writer_, std::exchange(held_, {}));
  due_.reset();
}

}  // namespace tensorcall::cli
