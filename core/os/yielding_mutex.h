// A mutex for state that some threads poll in a tight loop. Those would win an ordinary mutex back every
// time, so here they stand aside for any thread that has real work to do.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/os/futex.h"

namespace tensorcall::core {

class YieldingMutex {
 public:
  void lock() noexcept {
    if (!try_lock()) [[unlikely]] {
      lock_contended();
    }
  }

  // Fails also if the mutex is free but wanted.
  bool try_lock() noexcept {
    std::uint32_t free = 0;
    return state_.compare_exchange_strong(free, kHeld, std::memory_order_acquire, std::memory_order_relaxed);
  }

  // For assertions.
  bool is_held() const noexcept { return (state_.load(std::memory_order_relaxed) & kHeld) != 0; }
  // A hint for the holder.
  bool wanted() const noexcept { return state_.load(std::memory_order_relaxed) != kHeld; }

  void unlock() noexcept {
    if (state_.fetch_sub(kHeld, std::memory_order_release) != kHeld) futex_wake(state_, 1);
  }

 private:
  // The bits above the first count the threads that want the mutex.
  static constexpr std::uint32_t kHeld = 1;
  static constexpr std::uint32_t kWanted = 2;

  // A poller lets go within about a microsecond, which is much less than a sleep costs.
  [[gnu::noinline]] void lock_contended() noexcept {
    state_.fetch_add(kWanted, std::memory_order_relaxed);
    for (int attempt = 0;; ++attempt) {
      std::uint32_t state = state_.load(std::memory_order_relaxed);
      if ((state & kHeld) == 0) {
        if (state_.compare_exchange_weak(state, state - kWanted + kHeld, std::memory_order_acquire)) return;
      } else if (attempt < 100) {
        relax_cpu();
      } else {
        futex_wait(state_, state);
      }
    }
  }

  std::atomic<std::uint32_t> state_{0};
};

}  // namespace tensorcall::core
