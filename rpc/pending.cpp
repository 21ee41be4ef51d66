#include <cassert>
#include <climits>
#include <optional>

#include <tensorcall/detail/pending.h>

#include "core/os/futex.h"
#include "core/os/interruption.h"
#include "rpc/client/call.h"
#include "rpc/progress/scheduler.h"

namespace tensorcall::detail {

// A step of `then` waits for the call at the start of its chain.
bool Pending::wait(Duration timeout) {
  std::optional<rpc::CallerMarks::Blocked> blocked;
  if (auto* call = dynamic_cast<rpc::Call*>(&origin()); call != nullptr && timeout > Duration::zero())
    blocked.emplace(call->marks);
  return sleep(timeout);
}

// Whichever of `on_ready` and `finish` comes second sees the other's bit, and with it the task or the result.
void Pending::on_ready(std::unique_ptr<Task> task) noexcept {
  task_ = std::move(task);
  if ((state_.fetch_or(kTask, std::memory_order_acq_rel) & kReady) != 0) execute(std::move(task_));
}

void Pending::finish() noexcept {
  const std::uint32_t before = state_.fetch_add(kReady, std::memory_order_acq_rel);
  assert((before & kReady) == 0);
  if ((before & kSleeper) != 0) core::futex_wake(state_, INT_MAX);
  if ((before & kTask) != 0) execute(std::move(task_));
}

bool Pending::sleep(Duration timeout) noexcept {
  if (ready() || timeout <= Duration::zero()) return ready();
  const rpc::Scheduler::Waiting waiting;
  const core::TraceScope traced(rpc::Scheduler::tracer_of_this_thread(), core::Category::wait);
  return core::Interruption::wait(core::after(timeout), [&](core::Time until) {
    while (true) {
      const std::uint32_t state = state_.fetch_or(kSleeper, std::memory_order_acquire) | kSleeper;
      if ((state & kReady) != 0) return true;
      if (!core::futex_wait(state_, state, until)) return ready();
    }
  });
}

}  // namespace tensorcall::detail
