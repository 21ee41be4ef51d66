// Samples the process's use of processors, memory, the network and GPUs, for the counters of a trace.
#pragma once

#include <functional>

#include "core/trace/tracer.h"

namespace tensorcall::agents {

// Call it on the thread that has joined, whose processor time gets a counter of its own. Each call of the
// result records one sample, and those calls must not overlap.
std::function<void()> make_sampler(core::Tracer& tracer);

}  // namespace tensorcall::agents
