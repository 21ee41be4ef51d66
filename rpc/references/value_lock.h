// Keeps a `fetch` of one value apart from the serial functions that run on it. Any number of either kind may
// hold it at once, and they take turns in the order in which they came. Waiting takes no thread. Thread-safe.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>

#include "core/os/clock.h"
#include "rpc/progress/task_queue.h"

namespace tensorcall::rpc {

class Scheduler;

class ValueLock {
 public:
  enum class Use : std::uint8_t { fetch, serial };

  // A serial function may be waiting for another one on this value, by means that the library cannot see. So
  // that one queues behind a fetch for no longer than this.
  static constexpr Duration kLongestWait = std::chrono::milliseconds(100);

  // Returns false if the caller must wait. `make_task` is then called, and its task is posted once that
  // holds the lock.
  template <class MakeTask>
  bool acquire(Use use, std::uint64_t function, MakeTask make_task) {
    const std::lock_guard lock(mutex_);
    if (admits(use) && (waiting_.empty() || may_overtake(use))) {
      hold(use, function);
      return true;
    }
    waiting_.push_back({use, function, core::after(kLongestWait), make_task()});
    return false;
  }
  // A serial function that holds it has begun to wait in the library, and may be waiting for another serial
  // function on this value. So until it ends, those do not queue behind a fetch.
  void on_serial_wait(Scheduler& scheduler) noexcept;
  // Some time after a serial function has begun to wait for the lock.
  void on_wait_too_long(Scheduler& scheduler) noexcept;
  void release(std::uint64_t function, bool has_waited, Scheduler& scheduler) noexcept;

 private:
  struct Waiter {
    Use use;
    std::uint64_t function;
    core::Time may_overtake_at;
    std::unique_ptr<Task> task;
  };

  bool admits(Use use) const noexcept { return holders_.empty() || use == use_; }
  bool may_overtake(Use use) const noexcept { return use == Use::serial && waiting_holders_ != 0; }
  void hold(Use use, std::uint64_t function) {
    use_ = use;
    ++holders_[function];
  }
  void admit_and_unlock(std::unique_lock<std::mutex>& lock, Scheduler& scheduler) noexcept;

  std::mutex mutex_;
  Use use_ = Use::fetch;
  // Calls by function.
  std::map<std::uint64_t, int> holders_;
  int waiting_holders_ = 0;
  std::list<Waiter> waiting_;
};

}  // namespace tensorcall::rpc
