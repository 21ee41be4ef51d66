// How a thread passes the time between two empty polls. Spinning is only worth it on a core that nobody else
// wants, and the one way to find that out is to offer the core and see how long it takes to get it back.
#pragma once

#include <algorithm>
#include <atomic>

#include "rpc/progress/timing.h"

namespace tensorcall::rpc {

// For how long to spin, by what has come of it: each spin that ends in sleep halves the next, and one that
// succeeds restores it. Once it has come to nothing, a full spin now and then finds out whether that has
// changed. Calls must not overlap, except those of `of`.
class SpinBudget {
 public:
  // For a new wait. Returns whether it may spin.
  bool begin() noexcept {
    if (misses() < kMostHalvings) return true;
    return ++skipped_ % kSkippedPerTry == 0;
  }
  Duration of(Duration full) const noexcept {
    return misses() < kMostHalvings ? full / (1 << misses()) : full;
  }
  void on_success() noexcept { misses_.store(0, std::memory_order_relaxed); }
  void on_sleep() noexcept {
    misses_.store(std::min(misses() + 1, kMostHalvings), std::memory_order_relaxed);
  }

 private:
  static constexpr int kMostHalvings = 4;
  static constexpr unsigned kSkippedPerTry = 32;

  int misses() const noexcept { return misses_.load(std::memory_order_relaxed); }

  std::atomic<int> misses_{0};
  unsigned skipped_ = 0;
};

// Covers one wait on one thread.
class Spinner {
 public:
  explicit Spinner(core::Time now) noexcept : last_offer_(now), next_yield_(now + kWakeUp) {}

  // After a poll that found something. A long transfer offers its core too, since a thread that has woken for
  // a small call would otherwise wait out a whole time slice.
  void restart(core::Time now) noexcept;
  // How often to poll between two pauses. A pause and a look at the clock cost several polls, and a message
  // that arrives during them waits.
  static int polls_per_pause() noexcept;
  // Returns false if the thread should sleep instead of polling again. If it yields, `now` follows the clock.
  bool pause(core::Time& now) noexcept;

 private:
  core::Time last_offer_;
  core::Time next_yield_;
};

}  // namespace tensorcall::rpc
