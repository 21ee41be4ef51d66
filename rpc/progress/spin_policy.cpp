#include "rpc/progress/spin_policy.h"

#include <sched.h>

namespace tensorcall::rpc {
namespace {

using namespace std::chrono_literals;

// A yield that takes longer than this let another thread run.
constexpr Duration kSwitched = 1500ns;
// One that takes longer than this met a thread that uses its whole time slice.
constexpr Duration kStarved = 1ms;
// For a thread that keeps finding work.
constexpr Duration kLongestTurn = 50us;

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
  next_yield_ = now + kYieldEvery;
  if (now - last_offer_ >= kLongestTurn && now >= this_core.sleep_until) offer_core(now);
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
  state.shared = away > kSwitched;
  // One long absence may be chance. Repeated ones are answered with sleep, for long enough that the next try
  // costs little in comparison.
  state.starved_yields =
      away > kStarved ? std::min(state.starved_yields + 4, 16) : std::max(state.starved_yields - 1, 0);
  if (away > kStarved && state.starved_yields > 4)
    state.sleep_until = back + std::min<Duration>(32 * away, 200ms);
  *this = Spinner(back);
}

}  // namespace tensorcall::rpc
