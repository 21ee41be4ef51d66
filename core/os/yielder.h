// Offers a busy thread's core to others, and learns from how long it takes to get it back. Each thread needs
// its own.
#pragma once

#include <sched.h>

#include <algorithm>
#include <chrono>

#include "core/os/clock.h"

namespace tensorcall::core {

class Yielder {
 public:
  // The last offer was taken.
  bool is_core_shared() const noexcept { return is_core_shared_; }
  // False while the core is shared with a thread that uses its whole time slices, as each offer would cost
  // one.
  bool may_yield(Time now) const noexcept { return now >= next_try_; }

  // Returns the time afterwards. One long absence may be chance. Repeated ones end the offers, for long
  // enough that the next try costs little in comparison.
  Time yield(Time now) noexcept {
    ::sched_yield();
    const Time back = Clock::now();
    const Duration away = back - now;
    is_core_shared_ = away > kContextSwitch;
    starvation_ = away > kTimeSlice ? std::min(starvation_ + 4, 16) : std::max(starvation_ - 1, 0);
    if (away > kTimeSlice && starvation_ > 4) next_try_ = back + std::min(32 * away, 200 * kTimeSlice);
    return back;
  }

 private:
  // More than a system call takes, and less than running another thread does.
  static constexpr Duration kContextSwitch = std::chrono::nanoseconds(1500);
  // About the shortest that the kernel gives.
  static constexpr Duration kTimeSlice = std::chrono::milliseconds(1);

  bool is_core_shared_ = false;
  int starvation_ = 0;
  Time next_try_;
};

}  // namespace tensorcall::core
