// Lets a thread give up its waits in the library early, as Python must for Ctrl-C. Within the scope of an
// Interruption, each wait on that thread asks now and then whether to go on.
#pragma once

#include <algorithm>

#include "core/os/clock.h"

namespace tensorcall::core {

class Interruption {
 public:
  static constexpr Duration kAskEvery = std::chrono::milliseconds(40);

  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;

  // Whether the current thread should give up. Once true, it stays so for the rest of the scope.
  static bool requested() noexcept;

  // The deadline of one sleep, after which it is time to ask.
  static Time limit(Time deadline) noexcept {
    return in_scope() ? std::min(deadline, after(kAskEvery)) : deadline;
  }

  // Calls `sleep_until(Time)`, which returns whether the awaited thing has happened, and returns that too.
  // An interruption looks like the deadline passing.
  template <class Sleep>
  static bool wait(Time deadline, Sleep sleep_until) {
    if (!in_scope()) return sleep_until(deadline);
    while (!requested()) {
      const Time until = limit(deadline);
      if (sleep_until(until)) return true;
      if (until == deadline) break;
    }
    return false;
  }

 protected:
  Interruption() noexcept;
  ~Interruption();

  // Called at most every kAskEvery. The only lock that may be held is the one around join and shutdown.
  virtual bool ask() noexcept = 0;

 private:
  static bool in_scope() noexcept;

  Interruption* const outer_;
  // Unset until the first wait, so that a short call never reads the clock.
  Time next_question_;
  bool requested_ = false;
};

}  // namespace tensorcall::core
