// The primary contexts, which are the only ones, and each thread's stack of them.
#pragma once

#include <memory>
#include <mutex>
#include <set>

#include "entry.h"

namespace stand_in {

struct Stream;

struct Context {
  CUdevice device = 0;
  int gpu = 0;
  std::shared_ptr<Stream> legacy;          // Null until the context is first retained.
  std::set<std::shared_ptr<Stream>> busy;  // The streams that have work, destroyed ones too.
  // Host functions "may be serialized", says cuda.h, so one that blocks holds up the others.
  std::mutex host_function_turn;
};

// Refuses if the thread has none.
Context& current_context();

// Waits for all that is queued in the context now. Lets go of the lock meanwhile.
void synchronize(Context& context);

}  // namespace stand_in
