// Points in time for deadlines and spinning.
#pragma once

#include <chrono>
#include <ctime>

#include <tensorcall/options.h>

namespace tensorcall::core {

// CLOCK_MONOTONIC, which timerfds and futexes count in too.
using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;

inline constexpr Time kNever = Time::max();

// Saturates, so that kNoTimeout gives kNever.
inline Time after(Duration timeout, Time now = Clock::now()) noexcept {
  return timeout >= kNever - now ? kNever : now + timeout;
}

// Several times cheaper than Clock::now(), and behind it by up to kCoarseLag.
inline constexpr Duration kCoarseLag = std::chrono::milliseconds(10);
inline Time coarse_now() noexcept {
  timespec now{};
  ::clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return Time(std::chrono::seconds(now.tv_sec) + Duration(now.tv_nsec));
}

inline double seconds(Duration duration) noexcept { return std::chrono::duration<double>(duration).count(); }

inline timespec to_timespec(Duration duration) noexcept {
  const auto whole = std::chrono::duration_cast<std::chrono::seconds>(duration);
  return {whole.count(), (duration - whole).count()};
}

}  // namespace tensorcall::core
