#include "rpc/client/backlog.h"

#include <algorithm>

#include <tensorcall/detail/internal_functions.h>

#include "rpc/link/link.h"

namespace tensorcall::rpc {

std::vector<Call*> Backlog::list() const {
  std::vector<Call*> calls;
  for (const auto& [id, queue] : queues_) {
    for (const detail::Ref<Call>& call : queue) calls.push_back(call.get());
  }
  return calls;
}

void Backlog::push(Call& call) {
  call.sequence = ++pushed_;
  queues_[call.queue()].push_back(detail::Ref<Call>::to(call));
  if (call.subject != 0) by_subject_[{call.subject, call.sequence}] = &call;
  bytes_ += call.charge;
  if (call.nested) add_nested(call);
}

// On the callee it will wait for its subject's value, so the same thread waits for the call that makes that.
void Backlog::add_nested(Call& call) {
  const std::vector<Call*> calls = call.subject != 0 ? list() : std::vector<Call*>();
  for (Call* next = &call; next != nullptr;) {
    next->nested = true;
    nested_.push_back(next);
    const auto maker =
        next->subject != 0 ? std::ranges::find(calls, next->subject, &Call::result) : calls.end();
    next = maker != calls.end() && !(*maker)->nested ? *maker : nullptr;
  }
}

detail::Ref<Call> Backlog::take(Call& call) {
  auto taken = detail::Ref<Call>::to(call);
  const auto found = queues_.find(call.queue());
  auto& queue = found->second;
  queue.erase(
      std::ranges::lower_bound(queue, call.sequence, {}, [](const auto& each) { return each->sequence; }));
  if (queue.empty()) queues_.erase(found);
  by_subject_.erase({call.subject, call.sequence});
  if (call.nested) std::erase(nested_, &call);
  bytes_ -= call.charge;
  return taken;
}

Call* Backlog::next(CreditAccount& account, std::uint64_t last_id) {
  if (empty()) return nullptr;
  const auto age = [](const auto& queue) { return queue.second.front()->sequence; };
  Call& oldest = *std::ranges::min_element(queues_, {}, age)->second.front();
  if (account.admits(oldest.charge) || oldest.nested || detail::is_internal(oldest.function)) return &oldest;
  for (Call* call : nested_) {
    if (may_overtake(*call)) return call;
    // It may be coming back to an actor whose turn the calls ahead of it wait for, so those need no credit.
    if (!call->is_for_method || call->refs->chain == 0 || !order_of(*call).value_or(CallOrder{}).is_by_object)
      continue;
    for (const auto& [id, queue] : queues_) {
      Call& first = *queue.front();
      if (first.subject == call->subject && first.sequence < call->sequence && may_overtake(first))
        return &first;
    }
  }
  if (const auto total = account.ask_for(oldest.charge)) link_.notify(serde::Kind::credit_wanted, *total);
  for (const auto& [id, queue] : queues_) {
    if (overdrafts_wanted_.contains(id) || !may_overtake(*queue.front())) continue;
    overdrafts_wanted_[id] = 0;
    link_.notify(serde::Kind::overdraft_wanted, last_id, id);
  }
  return nullptr;
}

// Calls of that queue may have gone since the question, and hold credit now.
Call* Backlog::on_overdraft(std::uint64_t queue, std::uint64_t last_seen) {
  const auto asked = overdrafts_wanted_.extract(queue);
  const auto found = queues_.find(queue);
  if (!asked || found == queues_.end() || asked.mapped() > last_seen) return nullptr;
  return may_overtake(*found->second.front()) ? found->second.front().get() : nullptr;
}

// The callee may have begun to serve a function since it was asked about it.
void Backlog::trim() noexcept {
  if (empty()) orders_.clear();
}

detail::Ref<detail::Pending> Backlog::next_change() {
  if (!change_) change_ = detail::make_ref<detail::Pending>();
  return change_;
}

// False too while that is not known. A flush proves that the requests before it have arrived.
bool Backlog::may_overtake(const Call& call) {
  const std::optional<CallOrder> order = call.function != detail::kFlush ? order_of(call) : std::nullopt;
  if (!order) return false;
  const auto shares_turn = [&](const auto& queue) {
    const Call& first = *queue.second.front();
    return first.sequence < call.sequence && order_of(first).value_or(*order).turn == order->turn;
  };
  if (order->turn != 0 && std::ranges::count_if(queues_, shares_turn) != 0) return false;
  if (!order->is_by_object || call.subject == 0) return true;
  return std::none_of(
      by_subject_.lower_bound({call.subject, 0}), by_subject_.find({call.subject, call.sequence}),
      [&](const auto& older) { return order_of(*older.second).value_or(*order).is_by_object; });
}

std::optional<CallOrder> Backlog::order_of(const Call& call) {
  const auto [known, is_new] = orders_.try_emplace(call.preamble.function);
  if (is_new) link_.notify(serde::Kind::order_wanted, 0, call.preamble.function);
  return known->second;
}

}  // namespace tensorcall::rpc
