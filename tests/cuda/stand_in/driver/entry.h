// How every call enters the stand-in driver, and the two ways in which it objects. One lock guards all of the
// driver's state. `enter` takes it, and the functions in the other headers expect it to be held.
#pragma once

#include <cuda.h>

#include <functional>
#include <mutex>

namespace stand_in {

// An error that a real driver returns too. One that only a mistake can cause has a reason, which is printed.
struct Refusal {
  CUresult code;
  const char* reason = nullptr;
};

inline void require(bool holds, CUresult code, const char* reason = nullptr) {
  if (!holds) throw Refusal{code, reason};
}

// For what CUDA leaves undefined: aborts unless `holds`.
void insist(bool holds, const char* rule);

std::mutex& driver_lock();

// Runs the body of a driver function, and turns a Refusal into its code.
CUresult enter(const std::function<void()>& body, const char* function = __builtin_FUNCTION());

// Without the lock.
void run_host_function(CUhostFn function, void* argument);

// The state outlives the static destructors, since streams may still be at work while the process exits.
template <class T>
T& immortal() {
  static T& instance = *new T;
  return instance;
}

}  // namespace stand_in
