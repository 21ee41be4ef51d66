// The times that the progress engine goes by, beside Options::spin.
#pragma once

#include <chrono>

#include "core/os/clock.h"

namespace tensorcall::rpc {

// A thread may leave its connections unarmed while it is away for a moment. For as long as any does, a tick
// comes this often, and arms those that nobody has looked at for a quarter of that time.
inline constexpr Duration kTick = std::chrono::milliseconds(1);
inline constexpr Duration kUnattended = kTick / 4;

// A peer that takes nothing for this long no longer holds up the thread that is writing to it.
inline constexpr Duration kStall = std::chrono::seconds(1);

}  // namespace tensorcall::rpc
