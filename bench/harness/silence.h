// An 8-byte echo with 10 ms of silence before each call, and the context switches that a call costs.
#pragma once

#include "bench/harness/harness.h"
#include "cli/bench/work.h"

namespace tensorcall::bench {

struct Silence {
  const char* section;
  Work work;
};

inline constexpr Silence kSilence = {"silence", {}};
// It computes, since a handler's sleep would be a context switch of the benchmark's own.
inline constexpr Silence kSlowSilence = {"silence_1ms", {.compute = Seconds(1e-3)}};

// The server of `echo` must do the work, and its client must call the trial's `pause` before each call.
Scenario after(const Silence& silence, Scenario echo);

}  // namespace tensorcall::bench
