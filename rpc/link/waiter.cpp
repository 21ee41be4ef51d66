#include "rpc/link/waiter.h"

#include <algorithm>

#include "core/os/interruption.h"
#include "rpc/engine.h"

namespace tensorcall::rpc {

using Found = Pollable::Found;

// A caller that will not spin has no reason to wake another that is blocked.
void Waiter::begin() noexcept {
  SpinBudget& budget = link_.callers_budget();
  if (budget.begin()) budget_ = budget.of(link_.full_spin());
  Ownership& ownership = link_.ownership();
  if (budget_ != Duration::zero() || !ownership.has_blocked_caller()) ownership.take(caller_);
}

[[gnu::hot]] bool Waiter::wait(Duration timeout) noexcept {
  const core::TraceScope waiting(link_.tracer(), core::Category::wait, {}, link_.peer_rank());
  now_ = core::Clock::now();
  deadline_ = core::after(timeout, now_);
  Next next = Next::spin;
  while (next == Next::spin || next == Next::block) next = next == Next::spin ? spin() : block();
  if (next == Next::end) return true;
  link_.locked([&] { link_.ownership().release(caller_); });
  return result_.sleep(core::time_until(deadline_));
}

// It polls once more after a yield, however long that has taken, since the peer has probably had the core.
[[gnu::hot]] Waiter::Next Waiter::spin() noexcept {
  Spinner spinner(now_);
  for (core::Time until = now_ + budget_; budget_ != Duration::zero();) {
    Found found = Found::nothing;
    Next next = Next::spin;
    link_.if_unlocked([&] { next = poll(found); });
    if (next != Next::spin) return next;
    const core::Time polled = now_ = core::Clock::now();
    if (now_ >= deadline_) break;
    if (found == Found::bulk) {
      if (core::Interruption::requested()) return Next::sleep;
      until = now_ + budget_;
      spinner.restart(now_);
    } else if (now_ < until && spinner.pause(now_)) {
      if (now_ - polled > kWakeUp) link_.engine().scheduler().tick_early(now_);
    } else {
      break;
    }
  }
  return Next::block;
}

[[gnu::always_inline]] inline Waiter::Next Waiter::poll(Found& found) {
  Ownership& ownership = link_.ownership();
  if (ownership.has_blocked_caller()) return Next::sleep;
  if (!ownership.has_caller()) ownership.take(caller_);
  for (int polls = Spinner::polls_per_pause(); polls != 0 && !result_.ready(); --polls) {
    found = link_.pump();
    if (found != Found::nothing || link_.is_lock_wanted()) break;
  }
  if (!result_.ready()) return Next::spin;
  if (!has_slept_) link_.callers_budget().on_success();
  return end();
}

Waiter::Next Waiter::end() {
  if (!link_.connection() || link_.outgoing().has_backlog()) {
    link_.ownership().release(caller_);
  } else {
    link_.ownership().release_or_lease(caller_, now_, *link_.connection());
  }
  link_.outgoing().joining().on_wait_end();
  return Next::end;
}

// An Interruption may take long to answer, so it is asked only once the connection is left to the workers.
[[gnu::hot]] Waiter::Next Waiter::block() noexcept {
  link_.engine().scheduler().tick_early(now_);
  Next next = Next::sleep;
  link_.locked([&] { next = prepare_to_block(); });
  if (sleep_.is_on()) {
    const ConnectionSleep::End end = sleep_.sleep(core::Interruption::limit(deadline_));
    link_.locked([&] {
      sleep_.end();
      if (end != ConnectionSleep::End::timeout)
        next = on_unblocked(end == ConnectionSleep::End::descriptor_ready);
    });
    sleep_.give_back_alarm();
  }
  return next != Next::end && core::Interruption::requested() ? Next::sleep : next;
}

Waiter::Next Waiter::prepare_to_block() {
  Ownership& ownership = link_.ownership();
  if (result_.ready() || now_ >= deadline_) return Next::sleep;
  if (!std::exchange(has_slept_, true) && budget_ != Duration::zero()) link_.callers_budget().on_sleep();
  if (!ownership.is_owner(caller_) || ownership.has_worker() || !link_.connection()) return Next::sleep;
  ownership.suspend_lease();
  return sleep_.begin(*link_.connection()) ? Next::sleep : on_unblocked(false);
}

[[gnu::hot]] Waiter::Next Waiter::on_unblocked(bool is_ready) {
  if (is_ready && link_.connection()) (*link_.connection())->on_ready();
  const Found found = result_.ready() ? Found::nothing : link_.pump();
  now_ = core::Clock::now();
  if (result_.ready()) return end();
  if (found == Found::bulk) budget_ = link_.full_spin();
  return found == Found::bulk ? Next::spin : found == Found::nothing ? Next::block : Next::sleep;
}

}  // namespace tensorcall::rpc
