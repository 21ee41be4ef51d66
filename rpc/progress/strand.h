// Hands tasks to the scheduler one at a time, in order. Thread-safe.
#pragma once

#include <cassert>
#include <memory>
#include <mutex>

#include "rpc/progress/scheduler.h"

namespace tensorcall::rpc {

class Strand {
 public:
  using Post = void (Scheduler::*)(std::unique_ptr<Task>) noexcept;

  explicit Strand(Post post = &Scheduler::post) noexcept : post_(post) {}

  void post(std::unique_ptr<Task> task, Scheduler& scheduler) {
    std::unique_lock lock(mutex_);
    if (std::exchange(is_busy_, true)) return waiting_.push(std::move(task));
    lock.unlock();
    (scheduler.*post_)(std::move(task));
  }

  // Follows each task. `ends_task` says that the current one is about to end.
  void next(Scheduler& scheduler, bool ends_task = true) {
    std::unique_lock lock(mutex_);
    assert(is_busy_);
    is_busy_ = !waiting_.empty();
    if (!is_busy_) return;
    std::unique_ptr<Task> task = waiting_.pop();
    lock.unlock();
    if (ends_task) Scheduler::end_soon(Scheduler::Next::own_successor);
    (scheduler.*post_)(std::move(task));
  }

 private:
  const Post post_;
  std::mutex mutex_;
  TaskQueue waiting_;
  bool is_busy_ = false;
};

}  // namespace tensorcall::rpc
