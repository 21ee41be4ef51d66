#include "rpc/references/value_lock.h"

#include "rpc/progress/scheduler.h"

namespace tensorcall::rpc {

void ValueLock::on_serial_wait(Scheduler& scheduler) noexcept {
  std::unique_lock lock(mutex_);
  ++waiting_holders_;
  admit_and_unlock(lock, scheduler);
}

void ValueLock::on_wait_too_long(Scheduler& scheduler) noexcept {
  std::unique_lock lock(mutex_);
  admit_and_unlock(lock, scheduler);
}

void ValueLock::release(std::uint64_t function, bool has_waited, Scheduler& scheduler) noexcept {
  std::unique_lock lock(mutex_);
  if (--holders_[function] == 0) holders_.erase(function);
  if (has_waited) --waiting_holders_;
  admit_and_unlock(lock, scheduler);
}

// All that wait for the same use go together. A function that holds the lock gains nothing by overtaking,
// since it has to wait for its own turn, and a stream of its calls would keep a fetch out for ever.
void ValueLock::admit_and_unlock(std::unique_lock<std::mutex>& lock, Scheduler& scheduler) noexcept {
  TaskQueue admitted;
  if (!waiting_.empty()) {
    const Use use = holders_.empty() ? waiting_.front().use : use_;
    const bool admits_all = holders_.empty() || may_overtake(use);
    const core::Time now = core::Clock::now();
    for (auto waiter = waiting_.begin(); waiter != waiting_.end();) {
      const bool has_waited_too_long = use == Use::serial && waiter->may_overtake_at <= now;
      if (waiter->use == use &&
          (admits_all || (has_waited_too_long && !holders_.contains(waiter->function)))) {
        hold(use, waiter->function);
        admitted.push(std::move(waiter->task));
        waiter = waiting_.erase(waiter);
      } else {
        ++waiter;
      }
    }
  }
  lock.unlock();
  while (!admitted.empty()) scheduler.post(admitted.pop());
}

}  // namespace tensorcall::rpc
