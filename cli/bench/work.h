// What a benchmark's handler does before it replies, and the account of how long that took. It is the same
// for every contender.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

#include "cli/bench/sampler.h"

namespace tensorcall::bench {

struct Work {
  // The kernel adds its timer slack, which is 50 microseconds by default.
  Seconds sleep{};
  // In the thread's CPU time, so that a handler that has lost its core makes no progress.
  Seconds compute{};

  bool is_empty() const { return sleep == Seconds::zero() && compute == Seconds::zero(); }
};

// How busy a server's handlers were, as averages over some time.
struct Occupancy {
  double handlers_at_once = 0;
  // Only computing counts, and not the system calls of a sleep.
  double handler_cores = 0;
};

// Adds up the time that handlers spend on their work. Any thread may use it, and it may lie in memory that
// several processes share.
class WorkAccount {
 public:
  struct Reading {
    std::chrono::steady_clock::time_point at;
    std::chrono::nanoseconds elapsed;
    std::chrono::nanoseconds computed;
  };

  // Empty work reads no clock and writes nothing, so that it does not slow an echo.
  void perform(const Work& work) {
    if (!work.is_empty()) perform_and_count(work);
  }

  Reading read() const;
  // Work counts when it ends.
  Occupancy since(const Reading& before) const;

 private:
  void perform_and_count(const Work& work);

  std::atomic<std::int64_t> elapsed_ns_ = 0;
  std::atomic<std::int64_t> computed_ns_ = 0;
};

}  // namespace tensorcall::bench
