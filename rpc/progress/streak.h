// Tells when a link's only traffic has been a quick run of calls whose callers poll for the replies. Arming
// the connection between two such calls costs more than a call, and wakes the leader for nothing. Not
// thread-safe.
#pragma once

#include <algorithm>
#include <utility>

#include "core/os/clock.h"

namespace tensorcall::rpc {

class Streak {
 public:
  void on_call() noexcept { ++calls_; }
  // Something came that no caller polls for.
  void break_off() noexcept { periods_ = 0; }

  // At the end of a wait. A streak must be longer than the delay that its end can cause.
  bool is_long(core::Time now) noexcept {
    if (const Duration age = now - period_began_; age >= kPeriod) {
      const bool was_brisk = std::exchange(calls_, 0) >= kFewestCalls && age < 2 * kPeriod;
      periods_ = was_brisk ? std::min(periods_ + 1, kFewestPeriods) : 0;
      period_began_ = now;
    }
    return periods_ == kFewestPeriods;
  }

 private:
  static constexpr Duration kPeriod = std::chrono::milliseconds(1);
  static constexpr unsigned kFewestCalls = 4;
  static constexpr int kFewestPeriods = 2;

  core::Time period_began_;
  unsigned calls_ = 0;
  int periods_ = 0;
};

}  // namespace tensorcall::rpc
