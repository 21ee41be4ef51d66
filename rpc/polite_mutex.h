// A mutex for state that some threads poll in a tight loop. Those would win an ordinary mutex back every
// time, so here they stand aside for any thread that has real work to do.
#pragma once

#include <atomic>
#include <mutex>

#include "rpc/spinner.h"

namespace tensorcall::rpc {

class PoliteMutex {
 public:
  void lock() {
    if (mutex_.try_lock()) return;
    // Relaxed: the count is a hint, and the mutex does all the ordering.
    wanted_.fetch_add(1, std::memory_order_relaxed);
    if (!spin()) mutex_.lock();
    wanted_.fetch_sub(1, std::memory_order_relaxed);
  }

  // For pollers.
  bool try_lock() { return wanted_.load(std::memory_order_relaxed) == 0 && mutex_.try_lock(); }

  void unlock() { mutex_.unlock(); }

 private:
  // A poller lets go within about a microsecond, which is much less than a sleep costs.
  bool spin() {
    for (int attempt = 0; attempt < 200; ++attempt) {
      relax_cpu();
      if (mutex_.try_lock()) return true;
    }
    return false;
  }

  std::mutex mutex_;
  std::atomic<int> wanted_{0};
};

}  // namespace tensorcall::rpc
