#include "rpc/client/calls_in_flight.h"

#include <algorithm>

#include <fmt/core.h>

#include <tensorcall/detail/internal_functions.h>

#include "rpc/client/ending.h"
#include "rpc/engine.h"
#include "rpc/stream/item_receiver.h"

namespace tensorcall::rpc {
namespace {

using detail::Ref;
using serde::Kind;

// The exact clock is read only near the deadline. A stream's callee reports an expiry by itself.
bool is_overdue(const Call& call) noexcept {
  return core::coarse_now() + core::kCoarseLag >= call.deadline && call.items == nullptr &&
         core::Clock::now() >= call.deadline;
}

bool has_reply(const Call& call) noexcept { return call.preamble.kind >= Kind::reply; }

bool has_all_items(const Call& call) noexcept {
  return call.items == nullptr || call.items->is_complete(call.preamble);
}

}  // namespace

bool CallsInFlight::cancel(Call& call) {
  const bool withdrawn = withdraw(call);
  if (!withdrawn && !detach_some(call)) return false;
  fail_call<CancelledError>(
      take(call.id), withdrawn ? "was cancelled, and was not fully sent" : "was cancelled, and may have run",
      !withdrawn);
  if (!withdrawn) link_.notify(Kind::cancellation, call.id);
  return true;
}

core::Time CallsInFlight::expire(core::Time now) {
  core::Time next = core::kNever;
  statuses_.forget_ended(calls_);
  for (Call* call : calls_.list()) {
    if (call->deadline <= now) {
      time_out(*call);
      continue;
    }
    const core::Time asking = call->time_to_ask();
    next = std::min(next, call->next_check(now));
    if (asking <= now && !call->held && !detail::is_internal(call->function))
      statuses_.ask(call->id, CallStatuses::kMostHops, asking);
  }
  return next;
}

void CallsInFlight::maintain() {
  statuses_.forget_ended(calls_);
  calls_.trim();
  if (!link_.engine().is_in_shutdown()) return;
  for (const Call* call : calls_.list()) {
    if (call->items != nullptr) call->items->expect_reader();
  }
}

void CallsInFlight::on_written(std::uint64_t ticket) {
  if (Call* call = calls_.find(ticket)) on_request_written(*call);
}

void CallsInFlight::on_request_written(Call& call) {
  call.held = call.borrows = false;
  if (call.is_one_way()) finish_call(take(call.id));
}

// The call is unknown if it has timed out. Its timer may also be late, while a handler that has given up at
// the deadline replies at once. That reply must not pass for a result.
[[gnu::hot]] void CallsInFlight::on_reply(const serde::Preamble& preamble, Frame& frame) {
  Ref<MessageReferences> refs;
  if (preamble.extension_bytes != 0)
    refs = link_.references().receive(Kind::reply_references_held, preamble, frame);
  if (const auto total = receipts_.on_read(preamble.body_bytes)) link_.notify(Kind::receipt, *total);
  Call* call = calls_.find(preamble.id);
  if (call == nullptr || is_overdue(*call)) {
    if (call != nullptr) time_out(*call);
    return link_.after_unlock().frames.push_back(std::move(frame));
  }
  if (!detach_some(*call)) end_once_detached(*call);
  call->preamble = preamble;
  call->frame = std::move(frame);
  call->refs = std::move(refs);
  link_.stats().on_reply(*call);
  if (!call->is_detaching && has_all_items(*call)) finish_call(take(call->id));
}

// Returns whether the connection will not read the request's memory again.
bool CallsInFlight::detach_some(const Call& call) {
  return !call.held || (*link_.connection())->detach_some(call.id);
}

// A reply or a deadline can come before the connection has handed the request back, and that may have
// gigabytes. So it is copied in steps, between which the lock is free.
void CallsInFlight::end_once_detached(Call& call) {
  if (std::exchange(call.is_detaching, true)) return;
  link_.engine().scheduler().post_urgent(detail::make_task([this, id = call.id, link = call.link] {
    link->detach(id);
    link->locked([&] {
      Call* detached = calls_.find(id);
      if (detached == nullptr) return;
      detached->is_detaching = false;
      if (has_reply(*detached) && has_all_items(*detached)) return finish_call(take(id));
      if (detached->deadline <= core::Clock::now()) time_out(*detached);
    });
  }));
}

void CallsInFlight::on_item(const serde::Preamble& preamble, Frame& frame) {
  Ref<MessageReferences> refs;
  if (preamble.extension_bytes != 0)
    refs = link_.references().receive(Kind::item_references_held, preamble, frame);
  Call* call = calls_.find(preamble.id);
  if (call == nullptr || call->items == nullptr)
    return link_.after_unlock().frames.push_back(std::move(frame));
  call->items->on_item(preamble, frame, std::move(refs));
  if (!call->is_detaching && has_all_items(*call)) finish_call(take(call->id));
}

// Returns whether the request will never arrive.
bool CallsInFlight::withdraw(Call& call) {
  if (!call.held) return false;
  std::vector<Frame>& dropped = link_.after_unlock().frames;
  if (!(*link_.connection())->cancel(call.id, dropped)) return false;
  link_.references().drop(Kind::request_references_held, call.id);
  link_.notify(Kind::withdrawal, call.id, share_of(credit_bytes_, call.charge));
  return true;
}

void CallsInFlight::time_out(Call& call) {
  if (call.is_detaching) return;
  const bool withdrawn = withdraw(call);
  if (!withdrawn && !detach_some(call)) return end_once_detached(call);
  const std::uint64_t id = call.id;
  Ref<Call> taken = take(id);
  if (call.is_one_way()) {
    // It will arrive, and the peer reports what becomes of it.
    if (!withdrawn) return finish_call(std::move(taken));
    link_.outgoing().one_ways().on_withdrawal();
  }
  const std::string status = statuses_.of(id);
  fail_call<TimeoutError>(
      std::move(taken),
      fmt::format("{}, and {}{}{}{}", timed_out(call), withdrawn ? "was not fully sent" : "may have run",
                  status.empty() ? "" : ". Shortly before, it ", status,
                  link_.outgoing().has_backlog()
                      ? ". Later calls to that peer are waiting for its credit_bytes"
                      : ""),
      !withdrawn);
  // The peer's own deadline is later by the time that the request took to reach it.
  if (!withdrawn) link_.notify(Kind::cancellation, id);
}

void CallsInFlight::on_close(const std::string& reason) {
  for (Call* call : calls_.list()) {
    if (call->is_one_way()) link_.outgoing().one_ways().on_withdrawal();
    const bool has_result = has_reply(*call) && has_all_items(*call);
    has_result ? finish_call(take(call->id)) : fail_as_lost(take(call->id), reason);
  }
}

}  // namespace tensorcall::rpc
