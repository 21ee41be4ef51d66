#include "rpc/progress/spin_policy.h"

#include "core/os/futex.h"
#include "core/os/yielder.h"

namespace tensorcall::rpc {
namespace {

thread_local constinit core::Yielder yielder;

}  // namespace

int Spinner::polls_per_pause() noexcept { return yielder.is_core_shared() ? 1 : 8; }

void Spinner::restart(core::Time now) noexcept {
  next_yield_ = now + kWakeUp;
  if (now - last_offer_ >= 3 * kWakeUp && yielder.may_yield(now)) *this = Spinner(yielder.yield(now));
}

// A thread that shares the core is likely the very peer that is being waited for. If it is a busy one, the
// kernel runs a sleeper ahead of it, and a yielder not.
bool Spinner::pause(core::Time& now) noexcept {
  core::Yielder& own = yielder;
  if (!own.may_yield(now)) return false;
  if (own.is_core_shared() || now >= next_yield_) {
    *this = Spinner(now = own.yield(now));
  } else {
    core::relax_cpu();
  }
  return true;
}

}  // namespace tensorcall::rpc
