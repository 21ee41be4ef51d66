// A mutex to hold through calls. A handler that waits for it gives up its place, which those calls may need.
#pragma once

#include <condition_variable>
#include <mutex>

#include "training/condition.h"

namespace tensorcall::training {

class CallMutex {
 public:
  // These throw CancelledError if the thread is interrupted.
  void lock() { try_lock_for(kNoTimeout); }
  bool try_lock_for(Duration timeout) {
    const Clock::time_point deadline = deadline_after(timeout);
    std::unique_lock lock(mutex_);
    while (is_taken_ && released_.wait(lock, deadline)) {
    }
    return !std::exchange(is_taken_, true);
  }
  // For a holder that needs no other handler in order to finish.
  void lock_despite_interrupts() {
    std::unique_lock lock(mutex_);
    is_free_.wait(lock, [this] { return !std::exchange(is_taken_, true); });
  }
  void unlock() {
    const std::lock_guard lock(mutex_);
    is_taken_ = false;
    released_.notify_all();
    is_free_.notify_all();
  }

 private:
  std::mutex mutex_;
  Condition released_;
  std::condition_variable is_free_;
  bool is_taken_ = false;
};

}  // namespace tensorcall::training
