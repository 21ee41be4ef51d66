#include "rpc/client/outgoing_calls.h"

#include <algorithm>

#include <fmt/core.h>

#include <tensorcall/detail/internal_functions.h>
#include <tensorcall/detail/watch_functions.h>

#include "rpc/client/borrowed_memory.h"
#include "rpc/client/ending.h"
#include "rpc/engine.h"
#include "rpc/link/link.h"
#include "rpc/link/waiter.h"
#include "rpc/message/deadline.h"
#include "transport/outgoing.h"

namespace tensorcall::rpc {
namespace {

using detail::Ref;
using serde::Kind;

// Copying less than this is quicker than waiting until it is written.
constexpr std::uint64_t kCopyRatherThanWait = std::uint64_t{256} << 10;

// A call with a longer timeout reads the clock only once its request is on its way, which saves time. But the
// thread may lose its core in between, and the callee's deadline would then be the earlier one.
constexpr Duration kShortTimeout = std::chrono::seconds(10);

// It proves that the requests before it have arrived, so it overtakes none.
constexpr std::uint64_t kFlushId = serde::function_id(detail::kFlush);

bool overtakes_backlog(const Call& call) noexcept {
  return (call.preamble.flags & serde::Preamble::kRetriedMaker) != 0 ||
         (detail::is_internal(call.function) && call.preamble.function != kFlushId);
}

// Such a peer may be waiting to hear that a reference will get no value, or for a relayed call to end.
bool reaches_leaving_peer(const Call& call) noexcept {
  return call.function == kClaim || call.function.starts_with(kRelayPrefix);
}

void note_start(Call& call) noexcept {
  if (call.timing.start == core::Time()) call.timing.start = core::Clock::now();
}

std::uint64_t bytes_on_host(const Frame& frame) noexcept {
  std::uint64_t total = frame.head.size();
  for (const Frame::Part& part : frame.parts) total += core::is_on_device(part) ? 0 : part.buffer.size();
  return total;
}

}  // namespace

// A blocking call is never refused: its thread bounds how many there can be.
[[gnu::hot]] void OutgoingCalls::call(Call& call) noexcept {
  const Scheduler::Waiting waiting;
  const CallerMarks::Blocked blocked(call.marks);
  Waiter waiter(link_, call);
  link_.locked([&] {
    link_.stats().on_call(call);
    link_.ownership().expect_reply(link_.connection());
    submit(call);
    waiter.begin();
  });
  waiter.wait(kNoTimeout);
}

[[gnu::hot]] void OutgoingCalls::call_async(Call& call) noexcept {
  link_.locked([&] {
    link_.stats().on_call(call);
    if (call.is_too_large) {
      if (link_.has_peer_limits() && fails_peers_limits(call)) return;
    } else if (call.is_blocking || has_room_for(call)) {
      // The connection would copy it to the heap, which may keep a whole burst for ever.
      if (was_last_call_held_ && std::exchange(call.may_change, false))
        link_.engine().capturer().capture_for(link_.send_allocator(), call.frame, {});
      submit(call, may_join_writes());
      return capture_unsent(call);
    }
    fail_call<OverloadedError>(
        Ref<Call>::to(call),
        fmt::format("was not sent: {} bytes are waiting for that peer already. Wait for earlier "
                    "calls, or raise backlog_bytes",
                    backlog_.bytes()));
  });
}

// If the other calls do not come after all, the end of the lease writes this one.
bool OutgoingCalls::may_join_writes() const noexcept {
  if (!joining_.is_peer_busy(in_flight_.size())) return false;
  const Scheduler& scheduler = link_.engine().scheduler();
  return (link_.ownership().is_leased() && joining_.expects_another()) ||
         (link_.ownership().has_worker() && scheduler.has_runnable() && scheduler.owns_current_thread());
}

bool OutgoingCalls::would_accept(const Call& call) noexcept {
  bool has_room = false;
  link_.locked([&] { has_room = has_room_for(call); });
  return has_room;
}

bool OutgoingCalls::has_room_to_retain(const Call& call) const noexcept {
  return link_.engine().fits_credit_and_backlog(retained_bytes_.load(std::memory_order_relaxed),
                                                call.frame.size());
}

void OutgoingCalls::refuse_to_retain(Call& call) noexcept {
  link_.locked([&] {
    link_.stats().on_call(call);
    fail_call<OverloadedError>(
        Ref<Call>::to(call),
        fmt::format("was not sent: calls to that peer that may be retried hold {} bytes already. Wait for "
                    "earlier calls, borrow the tensors, or raise backlog_bytes",
                    retained_bytes_.load(std::memory_order_relaxed)));
  });
}

void OutgoingCalls::send(Call& call, Duration timeout) noexcept {
  core::Time give_up = core::after(timeout);
  const bool large = bytes_on_host(call.frame) > kCopyRatherThanWait;
  for (Ref<detail::Pending> room;;) {
    link_.locked([&] {
      if (!std::exchange(room, {})) link_.stats().on_call(call);
      if (has_room_for(call)) return submit(call);
      if (core::Clock::now() >= give_up)
        return fail_call<OverloadedError>(Ref<Call>::to(call), "was not sent: the backlog stayed full");
      room = backlog_.next_change();
    });
    if (!room) break;
    if (!room->sleep(give_up - core::Clock::now())) give_up = core::Clock::now();
  }
  if (call.ready()) return;
  if (large && leaves_backlog(call, give_up)) link_.wait_while_writing(call);
  end_borrow(call);
}

// Returns false if the call is still there at the deadline.
bool OutgoingCalls::leaves_backlog(Call& call, core::Time deadline) noexcept {
  while (true) {
    Ref<detail::Pending> shrunk;
    link_.locked([&] {
      if (call.id == 0 && !call.ready()) shrunk = backlog_.next_change();
    });
    if (!shrunk) return true;
    if (!shrunk->sleep(deadline - core::Clock::now())) return false;
  }
}

bool OutgoingCalls::cancel(Call& call) noexcept {
  bool was_open = false;
  std::uint64_t to_detach = 0;
  link_.locked([&] {
    was_open = !call.ready();
    if (was_open && call.id == 0) {
      fail_call<CancelledError>(backlog_.take(call), "was cancelled, and was not sent");
      drain_backlog();
    } else if (was_open && !in_flight_.cancel(call)) {
      to_detach = call.id;
    }
  });
  if (to_detach == 0) return was_open;
  link_.detach(to_detach);
  return cancel(call);
}

OutgoingCalls::Remaining OutgoingCalls::expire(core::Time now) noexcept {
  Remaining remaining;
  const auto has_expired = [&](const Call& call) {
    if (call.deadline <= now) return true;
    remaining = {std::min(remaining.next_check, call.next_check(now)), remaining.calls + 1};
    return false;
  };
  link_.locked([&] {
    remaining = {in_flight_.expire(now), static_cast<std::int64_t>(in_flight_.size())};
    std::vector<Ref<Call>> expired = backlog_.take_if(has_expired);
    for (Ref<Call>& call : expired) {
      const std::string what = fmt::format("{}, and was not sent: {}", timed_out(*call),
                                           link_.connection() ? "the peer is still busy with earlier calls"
                                                              : "the peer has not accepted a connection");
      fail_call<TimeoutError>(std::move(call), what);
    }
    if (!expired.empty()) drain_backlog();
  });
  return remaining;
}

std::optional<std::uint64_t> OutgoingCalls::activity_if_idle() noexcept {
  std::optional<std::uint64_t> activity;
  link_.locked([&] {
    if (is_idle()) activity = last_id_;
  });
  return activity;
}

bool OutgoingCalls::has_unconfirmed_sends() noexcept {
  bool has_some = false;
  link_.locked([&] {
    has_some = !link_.closed() &&
               (one_ways_.unconfirmed() != 0 || std::ranges::any_of(backlog_.list(), &Call::is_one_way));
  });
  return has_some;
}

std::size_t OutgoingCalls::awaited_calls() noexcept {
  std::size_t count = 0;
  link_.locked([&] { count = in_flight_.size() + backlog_.list().size(); });
  return count;
}

bool OutgoingCalls::is_idle() {
  if (!backlog_.empty() || !link_.references().empty() ||
      !std::ranges::all_of(in_flight_.list(), &detail::is_watch, &Call::function))
    return false;
  if (link_.closed() || account_.settled()) return true;
  if (const auto total = account_.ask_for_all()) link_.notify(Kind::credit_wanted, *total);
  return false;
}

// A handler that waits to send may hold a turn that all calls in the backlog need.
bool OutgoingCalls::has_room_for(const Call& call) const noexcept {
  return backlog_.empty() ||
         backlog_.bytes() + call.charge + charge_for(call.frame) <= link_.engine().backlog_bytes() ||
         call.is_always_accepted || detail::is_internal(call.function) ||
         (call.is_one_way() && !backlog_.has_any_like(call));
}

// The threads that wait for nested blocking calls bound those, so they need no credit.
bool OutgoingCalls::may_go_now(const Call& call) const noexcept {
  return link_.connection() &&
         ((backlog_.empty() && (account_.admits(call.charge) || call.nested)) || overtakes_backlog(call));
}

void OutgoingCalls::on_open(std::uint64_t credit_bytes) {
  account_ = CreditAccount(credit_bytes);
  in_flight_.on_open(credit_bytes);
  for (Call* call : backlog_.list()) {
    if (overtakes_backlog(*call)) dispatch_from_backlog(*call, core::Clock::now());
  }
  drain_backlog();
}

[[gnu::hot]] void OutgoingCalls::submit(Call& call, bool more) {
  if (link_.closed() || (!link_.liveness().takes_calls() && !reaches_leaving_peer(call)))
    return fail_as_lost(Ref<Call>::to(call), link_.closed() ? link_.close_reason() : Liveness::kLeaving);
  if (call.timeout <= Duration::zero())
    return fail_call<TimeoutError>(Ref<Call>::to(call),
                                   "was not sent: the call that is being served has timed out");
  call.charge += charge_for(call.frame);
  call.borrows = borrows_memory(call);
  const bool at_once = may_go_now(call);
  if (call.timeout < kShortTimeout) note_start(call);
  if (at_once) dispatch(call, call.timeout, more);
  note_start(call);
  // A one-way call may have waited for room since its start.
  call.deadline = core::after(call.timeout, call.is_one_way() ? core::Clock::now() : call.timing.start);
  link_.engine().expect_deadline(CallStatuses::time_to_ask(call.deadline, call.timeout));
  if (at_once) {
    joining_.on_request(more);
    // The caller still holds the arguments, so this runs no deleter.
    if (!call.ready()) call.frame.parts.clear();
    return;
  }
  link_.ownership().end_lease();
  const bool is_first = !backlog_.has_any_like(call);
  backlog_.push(call);
  if (is_first || call.nested) drain_backlog();
}

bool OutgoingCalls::fails_peers_limits(Call& call) {
  try {
    transport::check_outgoing(call.frame, link_.peer_intake());
    return false;
  } catch (const SerializationError& error) {
    fail_call<SerializationError>(Ref<Call>::to(call), fmt::format("was not sent: {}", error.what()));
    return true;
  }
}

// Ids are given out here, so that the peer sees no gap for a call that never left the backlog.
[[gnu::always_inline]] inline void OutgoingCalls::dispatch(Call& call, Duration remaining, bool more) {
  assert(call.id == 0 && !call.ready());
  if (fails_peers_limits(call)) return;
  call.frame.ticket = call.preamble.id = call.id = ++last_id_;
  set_time_left(call.preamble, call.timeout == kNoTimeout ? kNoTimeout : remaining);
  backlog_.on_dispatch(call);
  in_flight_.add(call);
  account_.spend(call.charge);
  if (call.is_one_way()) one_ways_.on_dispatch(call);
  if (call.refs) link_.references().hold(Kind::request_references_held, call.id, *call.refs);
  call.held = true;
  const std::size_t buffers = call.frame.buffer_count();
  const bool is_written = link_.transmit(call.preamble, call.frame, more);
  call.timing.account->made.add_sent(call.preamble, buffers);
  was_last_call_held_ = !is_written;
  if (is_written) in_flight_.on_request_written(call);
}

void OutgoingCalls::dispatch_from_backlog(Call& call, core::Time now) {
  const Ref<Call> taken = backlog_.take(call);
  if (link_.tracer() != nullptr) link_.stats().trace_backlog(call, now);
  dispatch(call, core::time_until(call.deadline, now));
  if (!call.frame.parts.empty()) link_.after_unlock().frames.push_back(std::move(call.frame));
}

void OutgoingCalls::drain_backlog() {
  const core::Time now = core::Clock::now();
  while (Call* call = link_.connection() ? backlog_.next(account_, last_id_) : nullptr)
    dispatch_from_backlog(*call, now);
  backlog_.announce_change();
}

void OutgoingCalls::on_order(std::uint64_t function, CallOrder order) {
  backlog_.on_order(function, order);
  drain_backlog();
}

void OutgoingCalls::on_overdraft(std::uint64_t queue, std::uint64_t last_seen) {
  if (Call* call = backlog_.on_overdraft(queue, last_seen)) dispatch_from_backlog(*call, core::Clock::now());
  drain_backlog();
}

void OutgoingCalls::add_to(PeerStats& stats, StatsByFunction& by_function) const {
  const core::Time now = core::Clock::now();
  const std::vector<Call*> calls = list();
  stats.backlog_calls += calls.size() - in_flight_.size();
  stats.backlog_bytes += backlog_.bytes();
  for (const Call* call : calls) by_function.add_open_call(call->timing, &FunctionCounters::made, now);
}

std::vector<Call*> OutgoingCalls::list() const {
  std::vector<Call*> calls = in_flight_.list();
  std::ranges::copy(backlog_.list(), std::back_inserter(calls));
  return calls;
}

void OutgoingCalls::fail_backlog(const std::string& reason) {
  for (Ref<Call>& call : backlog_.take_if([](const Call&) { return true; }))
    fail_as_lost(std::move(call), reason);
  backlog_.announce_change();
}

void OutgoingCalls::on_close(const std::string& reason) {
  in_flight_.on_close(reason);
  fail_backlog(reason);
  assert(in_flight_.empty() && backlog_.bytes() == 0);
  if (!account_.settled()) one_ways_.on_close(reason);
}

}  // namespace tensorcall::rpc
