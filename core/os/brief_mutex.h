// A mutex that many cores take, each for a few dozen instructions. A waiter only reads it until it is free,
// and sleeps only if the holder seems to have lost its core.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/os/futex.h"

namespace tensorcall::core {

class BriefMutex {
 public:
  void lock() noexcept {
    if (!try_lock()) [[unlikely]] {
      lock_contended();
    }
  }

  bool try_lock() noexcept {
    std::uint32_t free = kFree;
    return state_.compare_exchange_strong(free, kHeld, std::memory_order_acquire, std::memory_order_relaxed);
  }

  // For assertions.
  bool is_held() const noexcept { return state_.load(std::memory_order_relaxed) != kFree; }

  void unlock() noexcept {
    if (state_.exchange(kFree, std::memory_order_release) == kSleptOn) futex_wake(state_, 1);
  }

 private:
  static constexpr std::uint32_t kFree = 0;
  static constexpr std::uint32_t kHeld = 1;
  static constexpr std::uint32_t kSleptOn = 2;
  static constexpr int kLongestPause = 256;

  // Each look takes the cache line from the holder, so they get rarer.
  [[gnu::noinline]] void lock_contended() noexcept {
    for (int pause = 1; pause <= kLongestPause; pause += pause / 2 + 1) {
      for (int i = 0; i != pause; ++i) relax_cpu();
      if (!is_held() && try_lock()) return;
    }
    while (state_.exchange(kSleptOn, std::memory_order_acquire) != kFree) futex_wait(state_, kSleptOn);
  }

  std::atomic<std::uint32_t> state_{kFree};
};

}  // namespace tensorcall::core
