// How a request carries its deadline: as the time that is left, so that the machines' clocks need not agree.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

#include <tensorcall/options.h>

#include "serde/preamble.h"

namespace tensorcall::rpc {

inline void set_time_left(serde::Preamble& preamble, Duration left) noexcept {
  const std::int64_t microseconds = left / std::chrono::microseconds(1);
  preamble.remaining_us = left == kNoTimeout ? 0 : std::max<std::int64_t>(microseconds, 1);
}

inline Duration time_left_in(const serde::Preamble& preamble) noexcept {
  constexpr std::uint64_t kLongest = kNoTimeout / std::chrono::microseconds(1);
  if (preamble.remaining_us == 0 || preamble.remaining_us >= kLongest) return kNoTimeout;
  return std::chrono::microseconds(preamble.remaining_us);
}

}  // namespace tensorcall::rpc
