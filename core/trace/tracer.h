// Writes one agent's trace, in Chrome's JSON format. Events wait in a bounded queue for a thread of its own,
// so recording one makes no system call, and a process that is killed loses only its last tenth of a second.
// Thread-safe. In a forked child it records nothing.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <thread>
#include <unordered_map>
#include <vector>

#include "core/os/clock.h"
#include "core/os/system.h"
#include "core/trace/logger.h"

namespace tensorcall::core {

// The last three are the user's, in the order of TraceSpan::Activity.
enum class Category : std::uint8_t {
  encode,
  transfer,
  queue,
  handler,
  decode,
  wait,
  call,
  // A call that has failed, named for its error.
  failure,
  computing,
  communicating,
  waiting
};

struct TraceEvent {
  enum class Type : std::uint8_t {
    // On the thread that records it.
    span,
    // Belongs to no thread, so it may overlap others.
    flight,
    // The ends of an arrow. Each is drawn at the span that it lies in.
    arrow_from,
    arrow_to,
    counter,
    // About the thread that `id` names.
    thread_counter,
  };

  // One that lasts long is written in two parts, so that a process that is killed has left the first.
  enum class Part : std::uint8_t { whole, beginning, ending };

  Type type = Type::span;
  Part part = Part::whole;
  Category category = Category::call;
  // Empty means the category's.
  std::string name;
  // Of the call that it is part of.
  std::string function;
  Time start = Clock::now();
  Time end = start;
  // Pairs the ends of an arrow, across ranks.
  std::uint64_t id = 0;
  int peer = -1;
  // A counter's, or else a count of bytes.
  double value = 0;
  int thread = 0;
};

class Tracer {
 public:
  // Throws UsageError if files cannot be made in the folder.
  Tracer(const std::filesystem::path& folder, Logger logger);
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;
  ~Tracer() { finish(); }

  // On the thread that has joined the group. Opens the file, and calls `sample` ten times a second until
  // `finish`.
  void start(int rank, const std::string& name, std::function<void()> sample) noexcept;
  // Writes what is left, and closes the file. Later events are dropped.
  void finish() noexcept;

  void record(TraceEvent event) noexcept;
  // For a span or a flight that may last long. `key` stands for it until it is closed, which ends it.
  [[gnu::cold]] void open(const void* key, TraceEvent event) noexcept;
  [[gnu::cold]] void close(const void* key) noexcept;
  void count(std::string name, double value) noexcept {
    record({.type = TraceEvent::Type::counter, .name = std::move(name), .value = value});
  }
  // For `sample` only. Whether the file has an event of that thread.
  bool has_written_for(int thread) const noexcept { return named_threads_.contains(thread); }

  // Of messages. Relaxed: they are only sampled.
  std::atomic<std::uint64_t> bytes_sent{0};
  std::atomic<std::uint64_t> bytes_received{0};

 private:
  void run(const std::function<void()>& sample);
  void enqueue(TraceEvent event);
  void announce_open(Time begun_before);
  void write_events();
  void write(std::string_view text);

  const std::filesystem::path folder_;
  const Logger logger_;
  const Lineage lineage_;

  std::mutex mutex_;
  std::condition_variable is_due_;
  std::vector<TraceEvent> events_;
  std::unordered_map<const void*, TraceEvent> open_;
  std::uint64_t dropped_ = 0;
  bool is_finishing_ = false;
  bool is_finished_ = false;

  // Held through `start` and `finish`. The rest is theirs and the thread's.
  std::mutex life_mutex_;
  Descriptor file_;
  std::vector<TraceEvent> writing_;
  std::set<int> named_threads_;
  std::thread thread_;
};

// Records a span for its own life. Without a tracer it costs a test and no more.
class TraceScope {
 public:
  TraceScope(Tracer* tracer, Category category, std::string_view function = {}, int peer = -1) noexcept
      : tracer_(tracer) {
    if (tracer != nullptr) begin(category, function, peer);
  }
  TraceScope(const TraceScope&) = delete;
  TraceScope& operator=(const TraceScope&) = delete;
  ~TraceScope() {
    if (tracer_ != nullptr) tracer_->close(this);
  }

 private:
  [[gnu::cold]] void begin(Category category, std::string_view function, int peer) const noexcept;

  Tracer* const tracer_;
};

}  // namespace tensorcall::core
