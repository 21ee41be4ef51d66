#include "rpc/references/value_lock.h"

#include "rpc/scheduler.h"

namespace tensorcall::rpc {

void ValueLock::on_serial_wait(Scheduler& scheduler) noexcept {
  std::unique_lock lock(mutex_);
  ++waiting_holders_;
  admit_and_unlock(lock, scheduler);
}

void ValueLock::release(bool has_waited, Scheduler& scheduler) noexcept {
  std::unique_lock lock(mutex_);
  --holders_;
  if (has_waited) --waiting_holders_;
  admit_and_unlock(lock, scheduler);
}

// All that wait for the same use go together.
void ValueLock::admit_and_unlock(std::unique_lock<std::mutex>& lock, Scheduler& scheduler) noexcept {
  TaskQueue admitted;
  if (!waiting_.empty() && (holders_ == 0 || may_overtake(use_))) {
    const Use use = holders_ == 0 ? waiting_.front().use : use_;
    std::erase_if(waiting_, [&](Waiter& waiter) {
      if (waiter.use != use) return false;
      hold(use);
      admitted.push(std::move(waiter.task));
      return true;
    });
  }
  lock.unlock();
  while (!admitted.empty()) scheduler.post(admitted.pop());
}

}  // namespace tensorcall::rpc
