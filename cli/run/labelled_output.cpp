#include "cli/run/labelled_output.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include <fmt/format.h>

namespace tensorcall::cli {
namespace {

// Beyond this the pipes are not read, so the ranks wait for a slow reader as they would without labels.
constexpr std::size_t kMostQueued = std::size_t{64} << 10;

// Makes room for two pipes a rank. Returns the limit as it was.
rlimit raise_descriptor_limit() {
  rlimit limit{};
  check(getrlimit(RLIMIT_NOFILE, &limit), "cannot read the limit on descriptors");
  const rlimit raised{limit.rlim_max, limit.rlim_max};
  setrlimit(RLIMIT_NOFILE, &raised);
  return limit;
}

bool are_one_file(int first, int second) {
  struct stat one {};
  struct stat other {};
  return fstat(first, &one) == 0 && fstat(second, &other) == 0 && one.st_dev == other.st_dev &&
         one.st_ino == other.st_ino;
}

}  // namespace

LabelledOutput::Pipes::Pipes(LabelledOutput& output, int rank)
    : descriptor_limit_(output.descriptor_limit_), output_(output.open_pipe(rank, output.files_.front())) {
  if (output.files_.size() > 1) errors_.emplace(output.open_pipe(rank, output.files_.back()));
}

void LabelledOutput::Pipes::install() const noexcept {
  dup2(output_.get(), STDOUT_FILENO);
  dup2((errors_ ? *errors_ : output_).get(), STDERR_FILENO);
  setrlimit(RLIMIT_NOFILE, &descriptor_limit_);
}

LabelledOutput::LabelledOutput(int ranks)
    : descriptor_limit_(raise_descriptor_limit()), label_width_(std::to_string(ranks - 1).size()) {
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(fd, F_GETFD) < 0) check(open("/dev/null", O_RDWR), "cannot open /dev/null");
  }
  files_.emplace_back(STDOUT_FILENO);
  if (!are_one_file(STDOUT_FILENO, STDERR_FILENO)) files_.emplace_back(STDERR_FILENO);
}

int LabelledOutput::open_pipe(int rank, OutputFile& file) {
  std::array<int, 2> ends{};
  check(pipe2(ends.data(), O_CLOEXEC), "cannot make a pipe for a rank's output (see ulimit -n)");
  fcntl(ends[0], F_SETFL, O_NONBLOCK);
  streams_.emplace_back(ends[0], rank, fmt::format("{:{}}: ", rank, label_width_), file);
  return ends[1];
}

void LabelledOutput::report(std::string_view line) {
  files_.back().append(launcher_, line);
  for (OutputFile& file : files_) file.flush();
}

void LabelledOutput::relay(int descriptor, Clock::time_point deadline) {
  close_ended_streams();
  // `poll` skips a negative descriptor.
  std::vector<pollfd> watched;
  for (const RankStream& stream : streams_) {
    const bool has_room = stream.file().queued() < kMostQueued;
    watched.push_back({has_room ? stream.descriptor() : -1, POLLIN});
    if (has_room) deadline = std::min(deadline, stream.due().value_or(deadline));
  }
  for (const OutputFile& file : files_)
    watched.push_back({file.queued() != 0 ? file.descriptor() : -1, POLLOUT});
  watched.push_back({descriptor, POLLIN});
  const auto timeout = std::chrono::ceil<std::chrono::milliseconds>(
      std::clamp<Clock::duration>(deadline - Clock::now(), {}, std::chrono::hours(1)));
  poll(watched.data(), watched.size(), static_cast<int>(timeout.count()));

  auto result = watched.begin();
  const auto now = Clock::now();
  for (RankStream& stream : streams_) {
    if (result->revents != 0) stream.read();
    if (result->fd >= 0 && stream.due() && *stream.due() <= now) stream.show_unfinished_line();
    ++result;
  }
  close_ended_streams();
  for (OutputFile& file : files_) file.flush();
}

void LabelledOutput::drain(int rank) {
  for (RankStream& stream : streams_) {
    if (stream.rank() == rank) stream.drain();
  }
  close_ended_streams();
}

void LabelledOutput::close() {
  for (; !streams_.empty(); streams_.pop_front()) streams_.front().drain();
}

// If the file has failed, the rank's next write raises SIGPIPE.
void LabelledOutput::close_ended_streams() {
  streams_.remove_if([](const RankStream& stream) { return stream.has_ended(); });
}

bool LabelledOutput::is_flushed() const noexcept {
  return std::ranges::all_of(files_, [](const OutputFile& file) { return file.queued() == 0; });
}

int LabelledOutput::error() const noexcept {
  for (const OutputFile& file : files_) {
    if (file.error() != 0 && file.error() != EPIPE) return file.error();
  }
  return 0;
}

}  // namespace tensorcall::cli
