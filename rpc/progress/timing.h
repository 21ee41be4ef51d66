// The times by which threads take turns at connections. The engine chooses three: Options::spin, the tick and
// the stall. The others are multiples of those, or what the machine takes.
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

// About what it takes to wake a thread. Shorter work is not worth passing on, and a thread that spins keeps
// another waiting for its core for no longer than this.
inline constexpr Duration kWakeUp = std::chrono::microseconds(20);

}  // namespace tensorcall::rpc
