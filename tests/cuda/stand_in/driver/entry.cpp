#include "entry.h"

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>

#include "machine.h"

namespace stand_in {
namespace {

enum class Phase : std::uint8_t { loaded, running, forked, exiting };

std::atomic<Phase> phase = Phase::loaded;
thread_local const char* current_function = "";
thread_local bool in_host_function = false;

CUresult answer(const std::function<void()>& body, const char* function) {
  current_function = function;
  insist(!in_host_function, "a host function must not call CUDA");
  // Before the lock, which a thread that did not survive the fork may hold.
  if (phase == Phase::forked) return CUDA_ERROR_NOT_INITIALIZED;
  if (phase == Phase::exiting) return CUDA_ERROR_DEINITIALIZED;
  try {
    const std::lock_guard lock(driver_lock());
    body();
    return CUDA_SUCCESS;
  } catch (const Refusal& refusal) {
    if (refusal.reason) std::fprintf(stderr, "stand-in CUDA: %s fails: %s\n", function, refusal.reason);
    return refusal.code;
  }
}

}  // namespace

void insist(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "stand-in CUDA: %s breaks a rule: %s\n", current_function, rule);
  std::abort();
}

std::mutex& driver_lock() { return immortal<std::mutex>(); }

CUresult enter(const std::function<void()>& body, const char* function) {
  return phase == Phase::loaded ? CUDA_ERROR_NOT_INITIALIZED : answer(body, function);
}

void run_host_function(CUhostFn function, void* argument) {
  if (phase == Phase::exiting) return;
  in_host_function = true;
  function(argument);
  in_host_function = false;
}

extern "C" CUresult cuInit(unsigned flags) {
  const auto start = [&] {
    require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags must be 0");
    if (phase == Phase::running) return;
    read_machine();
    ::pthread_atfork(nullptr, nullptr, [] { phase = Phase::forked; });
    std::atexit([] {
      if (phase == Phase::running) phase = Phase::exiting;
    });
    phase = Phase::running;
  };
  return answer(start, __func__);
}

}  // namespace stand_in
