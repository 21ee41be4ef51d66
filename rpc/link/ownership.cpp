#include "rpc/link/ownership.h"

#include <algorithm>
#include <utility>

#include "rpc/progress/timing.h"

namespace tensorcall::rpc {

bool Ownership::take_for_worker() noexcept {
  return !has_blocked_caller() && !std::exchange(has_worker_, true);
}

void Ownership::release(const Caller& one) noexcept {
  if (is_owner(one)) caller_.store(nullptr, std::memory_order_relaxed);
  end_lease();
}

// A lease can delay a request from the peer until the tick, so the run must have lasted longer than that.
void Ownership::release_or_lease(const Caller& one, core::Time now, PolledConnection& connection) {
  if (is_owner(one)) caller_.store(nullptr, std::memory_order_relaxed);
  run_began_ = now - std::exchange(last_wait_ended_, now) < kTick ? std::min(run_began_, now) : now;
  is_leased_ = !has_blocked_caller() && now - run_began_ >= 2 * kTick;
  if (is_leased_ && !std::exchange(expects_tick_, true)) connection.add_to_tick();
}

// The run goes on, so a caller that has only been held up gets its lease back.
bool Ownership::on_tick(core::Time now) noexcept {
  const Duration unused = now - last_wait_ended_;
  if (unused >= (has_caller() ? kTick : kUnattended)) is_leased_ = false;
  return expects_tick_ = is_leased_ || (has_caller() && unused < kTick);
}

}  // namespace tensorcall::rpc
