// Points in time for deadlines and spinning.
#pragma once

#include <chrono>
#include <ctime>

#include <tensorcall/options.h>

namespace tensorcall::core {

// CLOCK_MONOTONIC, which timerfds and futexes count in too.
using Time = std::chrono::steady_clock::time_point;

inline Time read_clock(clockid_t clock) noexcept {
  timespec now;
  ::clock_gettime(clock, &now);
  return Time(std::chrono::seconds(now.tv_sec) + Duration(now.tv_nsec));
}

// The same as std::chrono::steady_clock, without the two pages of libstdc++ that a cold call would load.
struct Clock {
  static Time now() noexcept { return read_clock(CLOCK_MONOTONIC); }
};

inline constexpr Time kNever = Time::max();

// Saturates, so that kNoTimeout gives kNever.
inline Time after(Duration timeout, Time now = Clock::now()) noexcept {
  return timeout >= kNever - now ? kNever : now + timeout;
}

// The inverse of `after`. It is negative once the deadline has passed.
inline Duration time_until(Time deadline, Time now = Clock::now()) noexcept {
  return deadline == kNever ? kNoTimeout : deadline - now;
}

// Several times cheaper than Clock::now(), and behind it by up to kCoarseLag.
inline constexpr Duration kCoarseLag = std::chrono::milliseconds(10);
inline Time coarse_now() noexcept { return read_clock(CLOCK_MONOTONIC_COARSE); }

inline double seconds(Duration duration) noexcept { return std::chrono::duration<double>(duration).count(); }

inline timespec to_timespec(Duration duration) noexcept {
  const auto whole = std::chrono::duration_cast<std::chrono::seconds>(duration);
  return {whole.count(), (duration - whole).count()};
}

}  // namespace tensorcall::core
