#include "rpc/progress/turns.h"

#include <algorithm>
#include <cassert>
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
  if (std::exchange(claim.has_lent, false)) --of_object->lenders_;
  for (Turn* turn : {of_object, of_function}) {
    if (turn == nullptr) continue;
    assert(turn->holders_ > 0);
    for (const auto& reclaimer : std::exchange(turn->reclaimers_, {})) reclaimer->finish();
    --turn->holders_ == 0 ? pass_on(*turn, admitted) : admit_chain(*turn, admitted);
  }
  lock.unlock();
  if (ends_task && !admitted.empty()) Scheduler::end_soon(Scheduler::Next::own_successor);
  while (!admitted.empty()) scheduler_.post_or_run(admitted.pop());
}

void Turns::withdraw(TurnClaim& claim) noexcept {
  std::list<Turn::Waiter> withdrawn;
  std::unique_lock lock(mutex_);
  if (!std::exchange(claim.is_waiting, false)) return;
  for (Turn* turn : {claim.of_object.get(), claim.of_function}) {
    if (turn == nullptr) continue;
    const auto waiter = std::ranges::find(turn->waiting_, &claim, &Turn::Waiter::claim);
    if (waiter != turn->waiting_.end()) withdrawn.splice(withdrawn.end(), turn->waiting_, waiter);
  }
  assert(withdrawn.size() == 1);
  lock.unlock();
  scheduler_.post(std::move(withdrawn.front().task));
}

bool Turns::is_held_by(const Turn& turn, std::uint64_t chain) noexcept {
  const std::lock_guard lock(mutex_);
  return turn.holders_ != 0 && turn.chain_ == chain;
}

bool Turns::is_wanted(const TurnClaim& claim) noexcept {
  const std::lock_guard lock(mutex_);
  return (claim.holds_object && !claim.of_object->waiting_.empty()) ||
         (claim.holds_function && !claim.of_function->waiting_.empty());
}

// Only the flags say that the rest of the claim has been written.
Turns::Status Turns::status_of(const TurnClaim& claim) noexcept {
  const std::lock_guard lock(mutex_);
  return {claim.is_waiting ? obstacle(claim, nullptr) : nullptr,
          {claim.holds_function ? claim.of_function : nullptr,
           claim.holds_object ? claim.of_object.get() : nullptr}};
}

bool Turns::lend(TurnClaim& claim) noexcept {
  TaskQueue admitted;
  std::unique_lock lock(mutex_);
  if (!claim.holds_object || claim.shared_as != 0 || std::exchange(claim.has_lent, true)) return false;
  ++claim.of_object->lenders_;
  assert(claim.of_object->lenders_ <= claim.of_object->holders_);
  // The blocking call may need a function's turn that a waiter here holds on to.
  std::vector<Turn*> kept;
  for (const Turn::Waiter& waiter : claim.of_object->waiting_) {
    if (std::exchange(waiter.claim->holds_function, false)) kept.push_back(waiter.claim->of_function);
  }
  for (Turn* turn : kept) {
    if (--turn->holders_ == 0) pass_on(*turn, admitted);
  }
  admit_chain(*claim.of_object, admitted);
  lock.unlock();
  while (!admitted.empty()) scheduler_.post_or_run(admitted.pop());
  return true;
}

void Turns::reclaim(TurnClaim& claim) noexcept {
  std::unique_lock lock(mutex_);
  while (claim.has_lent && claim.of_object->holders_ > claim.depth) {
    const auto released = claim.of_object->reclaimers_.emplace_back(detail::make_ref<detail::Pending>());
    lock.unlock();
    released->sleep(kNoTimeout);
    lock.lock();
  }
  if (std::exchange(claim.has_lent, false)) --claim.of_object->lenders_;
}

// A call joins those that share a turn only while nobody waits, or they could keep it for ever.
Turn* Turns::obstacle(const TurnClaim& claim, const Turn* offered) noexcept {
  const auto admits = [&](const Turn& turn) {
    return turn.holders_ == 0 || (claim.shared_as != 0 && claim.shared_as == turn.shared_as_ &&
                                  (&turn == offered || turn.waiting_.empty()));
  };
  Turn* const object = claim.of_object.get();
  const auto is_lent_to = [&](const Turn& turn) {
    return claim.chain == turn.chain_ && turn.lenders_ == turn.holders_;
  };
  if (object != nullptr && !admits(*object) && !is_lent_to(*object)) return object;
  const bool needs_function = claim.of_function != nullptr && !claim.holds_function;
  return needs_function && !admits(*claim.of_function) ? claim.of_function : nullptr;
}

void Turns::hold(Turn& turn, const TurnClaim& claim) noexcept {
  if (turn.holders_++ != 0) return;
  turn.shared_as_ = claim.shared_as;
  turn.chain_ = claim.shared_as == 0 ? claim.chain : 0;
}

void Turns::hold(TurnClaim& claim) noexcept {
  assert(!claim.holds_object);
  claim.is_waiting = false;
  if (claim.of_object && claim.shared_as == 0 && claim.chain == 0) claim.chain = ++last_chain_;
  if (claim.of_function != nullptr && !std::exchange(claim.holds_function, true))
    hold(*claim.of_function, claim);
  claim.holds_object = claim.of_object != nullptr;
  if (!claim.holds_object) return;
  hold(*claim.of_object, claim);
  claim.depth = claim.of_object->holders_;
}

// One that is in the way of its function's turn waits there instead.
void Turns::admit_chain(Turn& turn, TaskQueue& admitted) noexcept {
  if (turn.lenders_ != turn.holders_) return;
  const auto waiter = std::ranges::find(turn.waiting_, turn.chain_,
                                        [](const Turn::Waiter& each) { return each.claim->chain; });
  if (waiter == turn.waiting_.end()) return;
  if (Turn* const taken = obstacle(*waiter->claim, &turn))
    return taken->waiting_.splice(taken->waiting_.end(), turn.waiting_, waiter);
  hold(*waiter->claim);
  admitted.push(std::move(waiter->task));
  turn.waiting_.erase(waiter);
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
    if (&turn == claim.of_function && ++claim.misses > kMostMisses && taken->lenders_ == 0) {
      claim.holds_function = true;
      hold(turn, claim);
    }
    taken->waiting_.splice(taken->waiting_.end(), turn.waiting_, turn.waiting_.begin());
  }
}

}  // namespace tensorcall::rpc
