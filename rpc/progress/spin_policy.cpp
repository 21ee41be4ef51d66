#include "rpc/progress/spin_policy.h"

#include <sched.h>

namespace tensorcall::rpc {
namespace {

// What this thread has learnt about its core.
struct Core {
  // Another thread wants it, likely the very peer that is being waited for. Yield at once.
  bool shared = false;
  // A busy thread has it. A sleeper is run ahead of that thread when it is woken, and a yielder is not.
  core::Time sleep_until;
  int starved_yields = 0;
};

thread_local constinit Core this_core;

}  // namespace

int Spinner::polls_per_pause() noexcept { return this_core.shared ? 1 : 8; }

void Spinner::restart(core::Time now) noexcept {
  next_yield_ = now + kWakeUp;
  if (now - last_offer_ >= 3 * kWakeUp && now >= this_core.sleep_until) offer_core(now);
}

bool Spinner::pause(core::Time now) noexcept {
  Core& state = this_core;
  if (now < state.sleep_until) return false;
  if (!state.shared && now < next_yield_) {
    relax_cpu();
    return true;
  }
  offer_core(now);
  return true;
}

void Spinner::offer_core(core::Time now) noexcept {
  Core& state = this_core;
  ::sched_yield();
  const core::Time back = core::Clock::now();
  const Duration away = back - now;
  state.shared = away > kContextSwitch;
  // An absence of a tick means a thread that uses its whole time slice. One may be chance. Repeated ones are
  // answered with sleep, for long enough that the next try costs little in comparison.
  const bool was_starved = away > kTick;
  state.starved_yields =
      was_starved ? std::min(state.starved_yields + 4, 16) : std::max(state.starved_yields - 1, 0);
  if (was_starved && state.starved_yields > 4)
    state.sleep_until = back + std::min<Duration>(32 * away, kStall / 5);
  *this = Spinner(back);
}

}  // namespace tensorcall::rpc
