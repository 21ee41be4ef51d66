// A mutex to hold through calls. A handler that waits for it gives up its place, which those calls may need.
#pragma once

#include <mutex>

#include "training/condition.h"

namespace tensorcall::training {

class Turn {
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
  void unlock() {
    const std::lock_guard lock(mutex_);
    is_taken_ = false;
    released_.notify_all();
  }

 private:
  std::mutex mutex_;
  Condition released_;
  bool is_taken_ = false;
};

}  // namespace tensorcall::training
