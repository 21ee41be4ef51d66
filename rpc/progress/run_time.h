// Whether tasks of one kind, such as the calls of one function, are known to end within a few microseconds.
// Thread-safe. It is a hint, so a lost update does no harm.
#pragma once

#include <algorithm>
#include <atomic>

namespace tensorcall::rpc {

class RunTime {
 public:
  bool is_short() const noexcept { return score() >= kEnough; }

  // One long run among many may be the kernel's doing. In a steady state nothing is written, so that cores
  // do not fight over this.
  void record(bool was_short) noexcept {
    const int next = std::clamp(score() + (was_short ? 1 : -kEnough), 0, 2 * kEnough);
    if (next != score()) score_.store(next, std::memory_order_relaxed);
  }
  void forget() noexcept { score_.store(0, std::memory_order_relaxed); }

 private:
  static constexpr int kEnough = 8;

  int score() const noexcept { return score_.load(std::memory_order_relaxed); }

  std::atomic<int> score_{0};
};

}  // namespace tensorcall::rpc
