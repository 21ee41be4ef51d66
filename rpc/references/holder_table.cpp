#include "rpc/references/holder_table.h"

#include <algorithm>

namespace tensorcall::rpc {

void HolderTable::retain(const ReferenceId& id, int owner_rank, const Acknowledgement& ack) {
  Account& account = accounts_[id.owner];
  account.rank = owner_rank;
  if (account.handles[id]++ == 0) account.unsent[id].is_held = true;
  if (!ack || !(account.unsent.contains(id) || account.under_way.contains(id))) return;
  account.acks.push_back(ack);
  make_due(id.owner, account);
}

void HolderTable::release(const ReferenceId& id) {
  Account& account = accounts_.at(id.owner);
  const auto found = account.handles.find(id);
  if (--found->second != 0) return;
  account.handles.erase(found);
  account.unsent[id].is_held = false;
  make_due(id.owner, account);
}

void HolderTable::report(const ReferenceId& id, std::shared_ptr<const Failure> failure) {
  Account& account = accounts_.at(id.owner);
  account.unsent[id] = {true, std::move(failure)};
  make_due(id.owner, account);
}

// It takes the lowest ids, so that this agent announces its own numbers in order.
std::optional<HolderTable::Batch> HolderTable::next_batch(std::uint64_t owner) {
  const auto found = accounts_.find(owner);
  if (found == accounts_.end()) return std::nullopt;
  Account& account = found->second;
  account.is_due = false;
  if (account.unsent.empty() || !account.under_way.empty()) return std::nullopt;
  while (!account.unsent.empty() && account.under_way.size() < account.batch_size)
    account.under_way.insert(account.unsent.extract(account.unsent.begin()));
  if (account.unsent.empty()) account.acks_under_way = std::exchange(account.acks, {});
  return Batch{account.rank, {self_, owner, ++sequence_, account.under_way}};
}

void HolderTable::on_batch_end(std::uint64_t owner, Delivery delivery) {
  Account& account = accounts_.at(owner);
  const auto batch = std::exchange(account.under_way, {});
  if (delivery == Delivery::failed) {
    for (const auto& [id, claim] : batch) {
      Claim& newest = account.unsent.try_emplace(id, claim).first->second;
      if (!newest.failure) newest.failure = claim.failure;
    }
    for (Acknowledgement& ack : std::exchange(account.acks_under_way, {}))
      account.acks.push_back(std::move(ack));
    account.failures = std::min(account.failures + 1, max_failures_);
    account.batch_size = std::max<std::size_t>(std::min(account.batch_size, 2 * batch.size()) / 4, 1);
    return;
  }
  account.failures = 0;
  account.batch_size = std::min(account.batch_size + account.batch_size / 64 + 1, Claims::kMost);
  if (delivery == Delivery::pointless) account.unsent.clear();
  give_back(account.acks_under_way);
  if (!account.unsent.empty()) return make_due(owner, account);
  give_back(account.acks);
  if (account.handles.empty()) accounts_.erase(owner);
}

// An owner that is absent may come back, and is then told what it has missed.
void HolderTable::tick(const std::function<Presence(std::uint64_t)>& presence_of) {
  for (auto next = accounts_.begin(); next != accounts_.end();) {
    auto& [owner, account] = *next++;
    if (account.unsent.empty() || !account.under_way.empty()) continue;
    const Presence presence = presence_of(owner);
    const bool is_hopeless = account.failures == max_failures_;
    if (presence == Presence::absent || is_hopeless) give_back(account.acks);
    if (presence == Presence::unknown && is_hopeless) {
      on_batch_end(owner, Delivery::pointless);
    } else if (presence != Presence::absent && !std::exchange(account.is_due, true)) {
      effects.due.push_back(owner);
    }
  }
}

void HolderTable::clear() {
  for (auto& [owner, account] : std::exchange(accounts_, {})) {
    give_back(account.acks);
    give_back(account.acks_under_way);
  }
}

void HolderTable::make_due(std::uint64_t owner, Account& account) {
  if (account.failures == 0 && account.under_way.empty() && !std::exchange(account.is_due, true))
    effects.due.push_back(owner);
}

void HolderTable::give_back(std::vector<Acknowledgement>& acks) {
  for (Acknowledgement& ack : std::exchange(acks, {})) effects.acks.push_back(std::move(ack));
}

}  // namespace tensorcall::rpc
