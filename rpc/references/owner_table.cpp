#include "rpc/references/owner_table.h"

#include <algorithm>
#include <cassert>

namespace tensorcall::rpc {

void OwnerTable::retain(const ReferenceId& id, Use use) {
  const auto found = find_or_add(id);
  ++(use == Use::handle ? found->second.handles : found->second.makers);
  review(found);
}

void OwnerTable::release(const ReferenceId& id, Use use) {
  const auto found = entries_.find(id);
  assert(found != entries_.end() && (use == Use::handle ? found->second.handles : found->second.makers) > 0);
  --(use == Use::handle ? found->second.handles : found->second.makers);
  review(found);
}

void OwnerTable::settle(const ReferenceId& id, Outcome outcome) {
  settle(entries_.at(id), std::move(outcome));
}

void OwnerTable::when_settled(const ReferenceId& id, std::unique_ptr<Task> task) {
  Entry& entry = entries_.at(id);
  (entry.outcome ? effects.due : entry.waiting).push_back(std::move(task));
}

// A batch that its sender gave up for lost may still come, after the one that took its place.
void OwnerTable::apply(const Claims& claims) {
  Holder& holder = holders_[claims.holder];
  if (claims.sequence <= holder.sequence) return;
  holder.sequence = claims.sequence;
  holder.may_hold = holder.was_present = true;
  reinstate(claims.holder, holder);
  for (const auto& [id, claim] : claims.by_id) {
    const auto found = find_or_add(id);
    if (id.creator == claims.holder) holder.announced = std::max(holder.announced, id.number);
    if (claim.failure) settle(found->second, {.failure = claim.failure});
    if (claim.is_held) {
      found->second.holders.insert(claims.holder);
      review(found);
    } else {
      drop(found, claims.holder);
    }
  }
}

void OwnerTable::tick(const std::function<Presence(std::uint64_t)>& presence_of) {
  for (auto next = holders_.begin(); next != holders_.end();) {
    const auto current = next++;
    auto& [incarnation, holder] = *current;
    const Presence presence = presence_of(incarnation);
    holder.was_present = holder.was_present || presence != Presence::unknown;
    if (presence == Presence::present) reinstate(incarnation, holder);
    holder.ticks_away = presence == Presence::present ? 0 : std::min(holder.ticks_away + 1, timeout_ticks_);
    if (holder.ticks_away < (holder.was_present ? kTicksOfGrace : timeout_ticks_)) continue;
    if (holder.may_hold) dispossess(incarnation, holder);
    // One that is only absent may come back, and its mark must still stand then.
    if (presence == Presence::unknown) holders_.erase(current);
  }
}

void OwnerTable::expect_makers_only_from(const std::set<std::uint64_t>& creators) {
  for (auto& [id, entry] : entries_) {
    if (entry.outcome || entry.makers != 0 || id.creator == self_ || creators.contains(id.creator)) continue;
    const Failure too_late{Failure::Kind::lost,
                           "the reference has no value: its owner is leaving, and takes no more calls"};
    settle(entry, {.failure = std::make_shared<const Failure>(too_late)});
  }
}

void OwnerTable::clear() {
  for (auto& [id, entry] : std::exchange(entries_, {})) {
    settle(entry, {});
    effects.freed.push_back(std::move(entry.outcome->value));
  }
}

OwnerTable::Entries::iterator OwnerTable::find_or_add(const ReferenceId& id) {
  const auto [found, is_new] = entries_.try_emplace(id);
  if (!is_new || id.creator == self_) return found;
  if (Holder& creator = holders_[id.creator]; id.number > creator.announced) {
    creator.may_hold = found->second.is_promised = true;
    found->second.holders.insert(id.creator);
  }
  return found;
}

void OwnerTable::settle(Entry& entry, Outcome outcome) {
  if (entry.outcome) return effects.freed.push_back(std::move(outcome.value));
  if (!outcome.failure) outcome.turn = std::make_shared<Turn>();
  entry.outcome = std::move(outcome);
  for (auto& task : std::exchange(entry.waiting, {})) effects.due.push_back(std::move(task));
}

void OwnerTable::drop(Entries::iterator entry, std::uint64_t holder) {
  entry->second.holders.erase(holder);
  if (holder == entry->first.creator) entry->second.is_promised = false;
  review(entry);
}

void OwnerTable::review(Entries::iterator entry) {
  auto& [holders, handles, makers, is_promised, outcome, waiting] = entry->second;
  if (holders.empty() && handles == 0 && makers == 0) {
    if (outcome) effects.freed.push_back(std::move(outcome->value));
    entries_.erase(entry);
  } else if (!outcome && !is_promised && makers == 0) {
    const Failure gone{Failure::Kind::lost,
                       "the reference has no value: its creator left before asking for one, or the value was "
                       "freed while its holders were cut off"};
    settle(entry->second, {.failure = std::make_shared<const Failure>(gone)});
  }
}

void OwnerTable::dispossess(std::uint64_t incarnation, Holder& holder) {
  holder.may_hold = false;
  for (auto next = entries_.begin(); next != entries_.end();) {
    const auto entry = next++;
    if (entry->first.creator == incarnation)
      holder.announced = std::max(holder.announced, entry->first.number);
    if (entry->second.holders.contains(incarnation)) holder.suspended.push_back(entry->first);
    drop(entry, incarnation);
  }
  std::erase_if(holder.suspended, [&](const ReferenceId& id) { return !entries_.contains(id); });
}

// It does not know that it was evicted, and will not claim again what it has claimed.
void OwnerTable::reinstate(std::uint64_t incarnation, Holder& holder) {
  for (const ReferenceId& id : std::exchange(holder.suspended, {})) {
    holder.may_hold = true;
    if (const auto found = entries_.find(id); found != entries_.end())
      found->second.holders.insert(incarnation);
  }
}

}  // namespace tensorcall::rpc
