// Reads Python's stacks for `tensorcall doctor` and `tensorcall top`. That takes the GIL, which a handler may
// never let go of. So a thread of its own asks for it, and the agent's thread waits for that one only
// briefly.
#pragma once

#include "rpc/engine.h"

namespace tensorcall::python {

// Neither this nor the result needs the GIL. The result is thread-safe.
rpc::Engine::ReadStacks make_stack_reader();

}  // namespace tensorcall::python
