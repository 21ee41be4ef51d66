// A condition variable that sleeps on a Future. So a handler that waits here gives up its place, as in a
// nested call, and Python's Ctrl-C ends the wait. Both methods are called under one mutex.
#pragma once

#include <chrono>
#include <coroutine>
#include <mutex>
#include <vector>

#include <tensorcall/options.h>

namespace tensorcall::training {

using Clock = std::chrono::steady_clock;

inline Clock::time_point deadline_after(Duration timeout) noexcept {
  const Clock::time_point now = Clock::now();
  return timeout < Clock::time_point::max() - now ? now + timeout : Clock::time_point::max();
}

class Condition {
 public:
  // Returns false if the deadline has passed. Throws CancelledError if the thread is interrupted.
  bool wait(std::unique_lock<std::mutex>& lock, Clock::time_point deadline);
  void notify_all();

 private:
  std::vector<std::coroutine_handle<>*> sleepers_;
};

// Sleeps in the same way.
void pause(Duration duration);

}  // namespace tensorcall::training
