#include "rpc/progress/turns.h"

#include <random>

#include "rpc/progress/scheduler.h"

namespace tensorcall::rpc {

// Chains cross agents, so each numbers its own from a random start.
Turns::Turns(Scheduler& scheduler) : scheduler_(scheduler) {
  std::random_device random;
  last_chain_ = std::uniform_int_distribution<std::uint64_t>(0, UINT64_MAX / 2)(random);
}

void Turns::release(TurnClaim& claim, bool ends_task) noexcept {
  TaskQueue admitted;
  std::unique_lock lock(mutex_);
  Turn* const of_object = std::exchange(claim.holds_object, false) ? claim.of_object.get() : nullptr;
  Turn* const of_function = std::exchange(claim.holds_function, false) ? claim.of_function : nullptr;
  for (Turn* turn : {of_object, of_function}) {
    if (turn != nullptr && --turn->holders_ == 0) pass_on(*turn, admitted);
  }
  lock.unlock();
  if (ends_task && !admitted.empty()) Scheduler::end_soon(Scheduler::Next::own_successor);
  while (!admitted.empty()) scheduler_.post_or_run(admitted.pop());
}

bool Turns::is_held_by(const Turn& turn, std::uint64_t chain) noexcept {
  const std::lock_guard lock(mutex_);
  return turn.holders_ != 0 && turn.chain_ == chain;
}

// A call joins those that share a turn only while nobody waits, or they could keep it for ever.
Turn* Turns::obstacle(const TurnClaim& claim, const Turn* offered) noexcept {
  const auto admits = [&](const Turn& turn) {
    return turn.holders_ == 0 || (claim.shared_as != 0 && claim.shared_as == turn.shared_as_ &&
                                  (&turn == offered || turn.waiting_.empty()));
  };
  Turn* const object = claim.of_object.get();
  if (object != nullptr && !admits(*object) && (claim.chain == 0 || claim.chain != object->chain_))
    return object;
  const bool needs_function = claim.of_function != nullptr && !claim.holds_function;
  return needs_function && !admits(*claim.of_function) ? claim.of_function : nullptr;
}

void Turns::hold(Turn& turn, const TurnClaim& claim) noexcept {
  if (turn.holders_++ != 0) return;
  turn.shared_as_ = claim.shared_as;
  turn.chain_ = claim.shared_as == 0 ? claim.chain : 0;
}

void Turns::hold(TurnClaim& claim) noexcept {
  if (claim.of_object && claim.shared_as == 0 && claim.chain == 0) claim.chain = ++last_chain_;
  if (claim.of_function != nullptr && !std::exchange(claim.holds_function, true))
    hold(*claim.of_function, claim);
  claim.holds_object = claim.of_object != nullptr;
  if (claim.holds_object) hold(*claim.of_object, claim);
}

// Two busy turns may never be free together. So a call that keeps missing holds on to its function's.
void Turns::pass_on(Turn& turn, TaskQueue& admitted) noexcept {
  constexpr int kMostMisses = 8;
  while (!turn.waiting_.empty()) {
    TurnClaim& claim = *turn.waiting_.front().claim;
    Turn* const taken = obstacle(claim, &turn);
    if (taken == nullptr) {
      hold(claim);
      admitted.push(std::move(turn.waiting_.front().task));
      turn.waiting_.pop_front();
      continue;
    }
    if (taken == &turn || turn.holders_ != 0) return;
    if (&turn == claim.of_function && ++claim.misses > kMostMisses) {
      claim.holds_function = true;
      hold(turn, claim);
    }
    taken->waiting_.splice(taken->waiting_.end(), turn.waiting_, turn.waiting_.begin());
  }
}

}  // namespace tensorcall::rpc
