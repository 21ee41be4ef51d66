// Short tasks that need the GIL, and must not wait for a handler's place. Thread-safe, without the GIL.
//
// They run in order, within one urgent task. Were each a task of its own, then while the GIL is held each
// would take a thread and a tick, and heartbeats and deadlines would wait behind them all.
#pragma once

#include <memory>
#include <mutex>

#include "rpc/progress/scheduler.h"

namespace tensorcall::python {

class GilTaskQueue : public std::enable_shared_from_this<GilTaskQueue> {
 public:
  // Before the first `post`.
  void run_on(rpc::Scheduler& scheduler) noexcept { scheduler_ = scheduler.weak_from_this(); }
  bool run_on_current_thread() const noexcept;

  // Without a scheduler, it runs on this thread.
  void post(std::unique_ptr<detail::Task> task) noexcept;

 private:
  void run_all() noexcept;

  std::weak_ptr<rpc::Scheduler> scheduler_;
  std::mutex mutex_;
  rpc::TaskQueue waiting_;
  bool is_running_ = false;
};

}  // namespace tensorcall::python
