#include "core/trace/tracer.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>

#include <fmt/core.h>

#include <tensorcall/error.h>

#include "core/trace/text.h"
#include "core/trace/trace_format.h"

namespace tensorcall::core {
namespace {

constexpr Duration kSampleEvery = std::chrono::milliseconds(100);
// As many again may be on their way into the file. Each takes 112 bytes, and more for a long name.
constexpr std::size_t kMostWaitingEvents = 1 << 16;
constexpr std::size_t kLongestTraceName = 200;

// On the thread that it comes from.
void adopt(TraceEvent& event) {
  thread_local const int kThread = static_cast<int>(::syscall(SYS_gettid));
  event.thread = kThread;
  for (std::string* text : {&event.name, &event.function}) {
    if (text->size() > kLongestTraceName) *text = std::string(start_of(*text, kLongestTraceName));
  }
}

}  // namespace

Tracer::Tracer(const std::filesystem::path& folder, Logger logger)
    : folder_(std::filesystem::absolute(folder)), logger_(std::move(logger)) {
  std::error_code error;
  std::filesystem::create_directories(folder_, error);
  if (!error && ::access(folder_.c_str(), W_OK | X_OK) == 0) return;
  throw UsageError(fmt::format("trace (TENSORCALL_TRACE) is '{}', which is no folder to write to: {}",
                               folder.native(), error ? error.message() : error_text(errno)));
}

// A name of its own keeps the file of a rank that was killed from its successor.
void Tracer::start(int rank, const std::string& name, std::function<void()> sample) noexcept {
  const std::lock_guard life(life_mutex_);
  try {
    const std::filesystem::path path = folder_ / fmt::format("rank{}-{}.json", rank, random_hex(4));
    file_ = Descriptor(check(::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666),
                             "cannot create " + path.string()));
    write(trace_opening(rank, name));
    thread_ = std::thread([this, sample = std::move(sample)] { run(sample); });
  } catch (const std::exception& error) {
    logger_.log(LogLevel::warning, "there will be no trace: {}", error.what());
  }
}

void Tracer::finish() noexcept {
  if (lineage_.forked()) return;
  const std::lock_guard life(life_mutex_);
  if (const std::lock_guard lock(mutex_); std::exchange(is_finishing_, true)) return;
  is_due_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void Tracer::record(TraceEvent event) noexcept {
  if (lineage_.forked()) return;
  adopt(event);
  const std::lock_guard lock(mutex_);
  enqueue(std::move(event));
}

void Tracer::open(const void* key, TraceEvent event) noexcept {
  if (lineage_.forked()) return;
  adopt(event);
  event.id = reinterpret_cast<std::uintptr_t>(key);
  const std::lock_guard lock(mutex_);
  open_[key] = std::move(event);
}

void Tracer::close(const void* key) noexcept {
  if (lineage_.forked()) return;
  const Time now = Clock::now();
  const std::lock_guard lock(mutex_);
  const auto closed = open_.extract(key);
  if (!closed) return;
  closed.mapped().end = now;
  enqueue(std::move(closed.mapped()));
}

// These two run under the lock. Counters and parts are few, and are never dropped.
void Tracer::enqueue(TraceEvent event) {
  if (is_finished_) return;
  if (events_.size() >= kMostWaitingEvents && event.type != TraceEvent::Type::counter &&
      event.type != TraceEvent::Type::thread_counter && event.part == TraceEvent::Part::whole) {
    ++dropped_;
    return;
  }
  events_.push_back(std::move(event));
  if (events_.size() == kMostWaitingEvents / 4) is_due_.notify_one();
}

void Tracer::announce_open(Time begun_before) {
  for (auto& [key, event] : open_) {
    if (event.part != TraceEvent::Part::whole || event.start >= begun_before) continue;
    event.part = TraceEvent::Part::beginning;
    enqueue(event);
    event.part = TraceEvent::Part::ending;
  }
}

void Tracer::run(const std::function<void()>& sample) {
  ::pthread_setname_np(::pthread_self(), "tc-trace");
  // SIGXFSZ too, so that a file that is too large is only an error.
  sigset_t all;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_BLOCK, &all, nullptr);
  try {
    bool is_last = false;
    for (Time next = Clock::now(); !is_last;) {
      std::unique_lock lock(mutex_);
      is_due_.wait_until(lock, next,
                         [&] { return is_finishing_ || events_.size() >= kMostWaitingEvents / 4; });
      is_last = is_finishing_;
      const std::uint64_t dropped = dropped_;
      announce_open(is_last ? Clock::now() : Clock::now() - kSampleEvery);
      lock.unlock();
      if (is_last || Clock::now() >= next) {
        next = after(kSampleEvery);
        // So that the sample knows of the threads that have just had their first span.
        write_events();
        sample();
        if (dropped != 0) count("dropped events", static_cast<double>(dropped));
      }
      write_events();
    }
    write(kTraceClosing);
  } catch (const std::exception& error) {
    logger_.log(LogLevel::warning, "the trace ends here: {}", error.what());
  }
  const std::lock_guard lock(mutex_);
  is_finished_ = true;
  events_ = {};
  writing_ = {};
  file_ = {};
}

void Tracer::write_events() {
  writing_.clear();
  std::unique_lock lock(mutex_);
  events_.swap(writing_);
  lock.unlock();
  const int process = ::getpid();
  std::string text;
  for (const TraceEvent& event : writing_) {
    if (named_threads_.insert(event.thread).second) append_thread_name(text, event.thread);
    append_event(text, event, process);
    if (text.size() >= 64 << 10) write(std::exchange(text, {}));
  }
  write(text);
}

void Tracer::write(std::string_view text) {
  while (!text.empty())
    text.remove_prefix(check(::write(file_.get(), text.data(), text.size()), "cannot write to its file"));
}

// A handler's span is named for its function, which is what one looks for.
void TraceScope::begin(Category category, std::string_view function, int peer) const noexcept {
  tracer_->open(this, {.category = category,
                       .name = std::string(category == Category::handler ? function : std::string_view()),
                       .function = std::string(function),
                       .peer = peer});
}

}  // namespace tensorcall::core
