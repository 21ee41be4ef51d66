// Keeps a `fetch` of one value apart from the serial functions that run on it. Any number of either kind may
// hold it at once, and they take turns in the order in which they came. Waiting takes no thread. Thread-safe.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <mutex>

#include "rpc/task_queue.h"

namespace tensorcall::rpc {

class Scheduler;

class ValueLock {
 public:
  enum class Use : std::uint8_t { fetch, serial };

  // Returns false if the caller must wait. `make_task` is then called, and its task is posted once that
  // holds the lock.
  template <class MakeTask>
  bool acquire(Use use, MakeTask make_task) {
    const std::lock_guard lock(mutex_);
    if (admits(use) && (waiting_.empty() || may_overtake(use))) {
      hold(use);
      return true;
    }
    waiting_.push_back({use, make_task()});
    return false;
  }
  // A serial function that holds it has begun to wait in the library, and may be waiting for another serial
  // function on this value. So until it ends, those do not queue behind a fetch.
  void on_serial_wait(Scheduler& scheduler) noexcept;
  void release(bool has_waited, Scheduler& scheduler) noexcept;

 private:
  struct Waiter {
    Use use;
    std::unique_ptr<Task> task;
  };

  bool admits(Use use) const noexcept { return holders_ == 0 || use == use_; }
  bool may_overtake(Use use) const noexcept { return use == Use::serial && waiting_holders_ != 0; }
  void hold(Use use) noexcept {
    use_ = use;
    ++holders_;
  }
  void admit_and_unlock(std::unique_lock<std::mutex>& lock, Scheduler& scheduler) noexcept;

  std::mutex mutex_;
  Use use_ = Use::fetch;
  int holders_ = 0;
  int waiting_holders_ = 0;
  std::list<Waiter> waiting_;
};

}  // namespace tensorcall::rpc
