#include "rpc/client/outgoing_calls.h"

#include <algorithm>

#include <fmt/core.h>

#include <tensorcall/detail/internal_functions.h>

#include "core/trace/text.h"
#include "rpc/engine.h"
#include "rpc/link/link.h"
#include "rpc/link/waiter.h"
#include "rpc/message/failure.h"
#include "rpc/progress/timing.h"
#include "transport/outgoing.h"

namespace tensorcall::rpc {
namespace {

using detail::Ref;
using serde::Kind;

// Copying less than this is quicker than waiting until it is written.
constexpr std::uint64_t kCopyRatherThanWait = std::uint64_t{256} << 10;
constexpr std::size_t kMaxOneWayNames = 1024;

// The caller of a one-way send cannot tell when it has left, so even memory that it has promised to leave
// alone must not be read after the send returns. What is on a GPU has been staged, unless the caller waits.
bool is_borrowed(const Buffer& buffer, const Call& call) noexcept {
  if (!buffer.device().is_cpu()) return call.is_blocking;
  if (buffer.is_view() || (call.is_blocking && may_change(buffer))) return true;
  return call.is_one_way() && buffer.size() != 0 && !buffer.storage()->offered() && !buffer.is_shared();
}

// It proves that the requests before it have arrived, so it overtakes none.
constexpr std::uint64_t kFlushId = serde::function_id(detail::kFlush);

bool overtakes_backlog(const Call& call) noexcept {
  return call.is_awaited_by_peer ||
         (detail::is_internal(call.function) && call.preamble.function != kFlushId);
}

std::uint64_t bytes_on_host(const Frame& frame) noexcept {
  std::uint64_t total = frame.head.size();
  for (const Frame::Part& part : frame.parts) total += core::is_on_device(part) ? 0 : part.buffer.size();
  return total;
}

}  // namespace

// `what` continues a sentence that begins with the call's description.
template <class ErrorType>
void OutgoingCalls::fail(Ref<Call> call, const std::string& what, bool may_have_run) {
  const std::string message =
      fmt::format("the {}{} {}", call->is_one_way() ? "one-way " : "", call->describe(), what);
  if (call->is_one_way()) count_failed_sends(1, message);
  link_.stats().on_call_end(*call, true);
  link_.after_unlock().frames.push_back(std::move(call->frame));
  call->refs = {};
  // On its own line, so that no temporary shares the text once another thread can see it.
  std::exception_ptr error = std::make_exception_ptr(ErrorType(message, may_have_run));
  call->fail(std::move(error));
  link_.release_after_unlock(std::move(call));
}

void OutgoingCalls::fail_as_lost(Ref<Call> call, const std::string& reason) {
  const bool was_sent = call->id != 0;
  fail<PeerLostError>(std::move(call),
                      fmt::format("failed, and {}: {}", was_sent ? "may have run" : "was not sent", reason),
                      was_sent);
}

// Under the lock, so that a continuation is queued before the link can look idle.
void OutgoingCalls::finish(Ref<Call> call) noexcept {
  assert(calls_.find(call->id) == nullptr);
  link_.stats().on_call_end(*call, call->preamble.kind == Kind::failure);
  if (call->has_listener()) link_.ownership().end_lease();
  call->finish();
  link_.release_after_unlock(std::move(call));
}

// A blocking call is never refused: its thread bounds how many there can be.
void OutgoingCalls::call(Call& call) noexcept {
  const Scheduler::Waiting waiting;
  Waiter waiter(link_, call);
  link_.locked([&] {
    link_.stats().on_call(call);
    submit(call);
    waiter.begin();
  });
  waiter.wait(kNoTimeout);
}

void OutgoingCalls::call_async(Call& call) noexcept {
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
    fail<OverloadedError>(
        Ref<Call>::to(call),
        fmt::format("was not sent: {} bytes are waiting for that peer already. Wait for earlier "
                    "calls, or raise backlog_bytes",
                    backlog_.bytes()));
  });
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
    fail<OverloadedError>(
        Ref<Call>::to(call),
        fmt::format("was not sent: calls to that peer that may be retried hold {} bytes already. Wait for "
                    "earlier calls, borrow the tensors, or raise backlog_bytes",
                    retained_bytes_.load(std::memory_order_relaxed)));
  });
}

// The caller still holds the arguments, so this runs no deleter.
void OutgoingCalls::capture_unsent(Call& call) {
  if (!call.may_change || call.ready()) return;
  if (call.held) return (*link_.connection())->detach(call.id);
  if (call.id == 0) link_.engine().capturer().capture_for(link_.send_allocator(), call.frame, {});
}

void OutgoingCalls::send(Call& call, Duration timeout) noexcept {
  core::Time give_up = core::after(timeout);
  const bool large = bytes_on_host(call.frame) > kCopyRatherThanWait;
  for (Ref<detail::Pending> room;;) {
    link_.locked([&] {
      if (!std::exchange(room, {})) link_.stats().on_call(call);
      if (has_room_for(call)) return submit(call);
      if (core::Clock::now() >= give_up)
        return fail<OverloadedError>(Ref<Call>::to(call), "was not sent: the backlog stayed full");
      room = on_backlog_change();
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
      if (call.id == 0 && !call.ready()) shrunk = on_backlog_change();
    });
    if (!shrunk) return true;
    if (!shrunk->sleep(deadline - core::Clock::now())) return false;
  }
}

Ref<detail::Pending> OutgoingCalls::on_backlog_change() {
  if (!room_) room_ = detail::make_ref<detail::Pending>();
  return room_;
}

// A message may have gigabytes, so it is not copied under the lock.
void OutgoingCalls::end_borrow(Call& call) noexcept {
  bool borrows = false;
  Frame::Parts parts;
  link_.locked([&] {
    borrows = !call.ready() && std::exchange(call.borrows, false);
    if (!borrows || call.held) return;
    link_.engine().stage(call.frame, core::Staging::at_once);
    parts = call.frame.parts;
  });
  if (!borrows) return;
  std::string shortage;
  try {
    for (Frame::Part& part : parts) {
      if (!core::is_on_device(part) && is_borrowed(part.buffer, call))
        part.buffer = Buffer::copy_of(part.buffer.bytes());
    }
  } catch (const std::exception& error) {
    shortage = error.what();
  }
  std::uint64_t ticket = 0;
  link_.locked([&] {
    if (!shortage.empty()) return link_.shut(shortage);
    if (call.ready()) return;
    if (call.id == 0) std::swap(call.frame.parts, parts);
    if (call.held) ticket = call.id;
  });
  if (ticket != 0) link_.detach(ticket);
}

bool OutgoingCalls::cancel(Call& call) noexcept {
  bool was_open = false;
  link_.locked([&] {
    was_open = !call.ready();
    if (!was_open) return;
    if (call.id == 0) {
      fail<CancelledError>(backlog_.take(call), "was cancelled, and was not sent");
      return drain_backlog();
    }
    const bool withdrawn = withdraw(call);
    fail<CancelledError>(
        take_call(call.id),
        withdrawn ? "was cancelled, and was not fully sent" : "was cancelled, and may have run", !withdrawn);
    if (!withdrawn) link_.notify(Kind::cancellation, call.id);
  });
  return was_open;
}

core::Time OutgoingCalls::expire(core::Time now) noexcept {
  core::Time next = core::kNever;
  const auto has_expired = [&](const Call& call) {
    if (call.deadline > now) next = std::min(next, call.deadline);
    return call.deadline <= now;
  };
  link_.locked([&] {
    for (Call* call : calls_.list()) {
      if (has_expired(*call)) time_out(*call);
    }
    std::vector<Ref<Call>> expired = backlog_.take_if(has_expired);
    for (Ref<Call>& call : expired) {
      const std::string what =
          fmt::format("timed out after {:g} s, and was not sent: {}", core::seconds(call->timeout),
                      link_.connection() ? "the peer is still busy with earlier calls"
                                         : "the peer has not accepted a connection");
      fail<TimeoutError>(std::move(call), what);
    }
    if (!expired.empty()) drain_backlog();
  });
  return next;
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
    has_some = !link_.closed() && (one_ways_sent_ > one_ways_confirmed_ ||
                                   std::ranges::any_of(backlog_.list(), &Call::is_one_way));
  });
  return has_some;
}

std::uint64_t OutgoingCalls::dispatched_sends() noexcept {
  std::uint64_t total = 0;
  link_.locked([&] { total = one_ways_sent_; });
  return total;
}

void OutgoingCalls::confirm_sends(std::uint64_t total) noexcept {
  link_.locked([&] { on_one_ways_finished(total); });
}

std::size_t OutgoingCalls::awaited_calls() noexcept {
  std::size_t count = 0;
  link_.locked([&] { count = calls_.size() + backlog_.list().size(); });
  return count;
}

bool OutgoingCalls::is_idle() {
  if (!calls_.empty() || !backlog_.empty() || !link_.references().empty()) return false;
  if (link_.closed() || account_.settled()) return true;
  if (const auto total = account_.ask_for_all()) link_.notify(Kind::credit_wanted, *total);
  return false;
}

// A handler that waits to send may hold a turn that all calls in the backlog need.
bool OutgoingCalls::has_room_for(const Call& call) const noexcept {
  return backlog_.empty() || backlog_.bytes() + charge_for(call.frame) <= link_.engine().backlog_bytes() ||
         call.is_awaited_by_peer || detail::is_internal(call.function) ||
         (call.is_one_way() && backlog_.first_of(call.preamble.function) == nullptr);
}

// The threads that wait for nested blocking calls bound those, so they need no credit. They only keep behind
// calls of their own function, whose order may matter.
bool OutgoingCalls::may_go_now(const Call& call) const noexcept {
  if (!link_.connection()) return false;
  if ((backlog_.empty() && account_.admits(call.charge)) || overtakes_backlog(call)) return true;
  return call.nested && call.preamble.function != kFlushId &&
         backlog_.first_of(call.preamble.function) == nullptr;
}

// A request waits for others only while the peer has more to do than is held back, and a thread is about to
// poll: a caller with a lease, or a worker that drains its queue.
bool OutgoingCalls::may_join_writes() const noexcept {
  constexpr std::size_t kFewestAhead = 4;
  if (calls_.size() < unflushed_ + std::max(unflushed_ + 1, kFewestAhead)) return false;
  const Ownership& ownership = link_.ownership();
  const Scheduler& scheduler = link_.engine().scheduler();
  return (ownership.is_leased() && caller_waits_promptly_) ||
         (ownership.has_worker() && scheduler.has_runnable() && scheduler.owns_current_thread());
}

// A caller that computes between its calls and their results wants the peer to work meanwhile.
void OutgoingCalls::on_wait(core::Time began) noexcept {
  caller_waits_promptly_ = began - last_request_ < kUnattended / 4;
}

void OutgoingCalls::on_open(std::uint64_t credit_bytes) {
  account_ = CreditAccount(credit_bytes);
  receipts_ = ReplyReceipts(credit_bytes);
  for (Call* call : backlog_.list()) {
    if (overtakes_backlog(*call)) dispatch_from_backlog(*call, core::Clock::now());
  }
  drain_backlog();
}

void OutgoingCalls::submit(Call& call, bool more) {
  // A peer that is leaving may be waiting to hear that a reference will get no value.
  if (link_.closed() || (!link_.liveness().takes_calls() && call.function != kClaim))
    return fail_as_lost(Ref<Call>::to(call), link_.closed() ? link_.close_reason() : Liveness::kLeaving);
  if (call.timeout <= Duration::zero())
    return fail<TimeoutError>(Ref<Call>::to(call),
                              "was not sent: the call that is being served has timed out");
  call.charge = charge_for(call.frame);
  call.borrows = std::any_of(call.frame.parts.begin(), call.frame.parts.end(),
                             [&](const Frame::Part& part) { return is_borrowed(part.buffer, call); });
  const bool at_once = may_go_now(call);
  if (at_once) dispatch(call, call.timeout, more);
  // Reading the clock takes a while, so it is done when the request is on its way. A one-way call may have
  // waited for room since its start.
  if (call.timing.start == core::Time()) call.timing.start = core::Clock::now();
  call.deadline = core::after(call.timeout, call.is_one_way() ? core::Clock::now() : call.timing.start);
  link_.engine().expect_deadline(call.deadline);
  if (at_once) {
    unflushed_ = more ? unflushed_ + 1 : 0;
    last_request_ = call.timing.start;
    // The caller still holds the arguments, so this runs no deleter.
    if (!call.ready()) call.frame.parts.clear();
    return;
  }
  link_.ownership().end_lease();
  const bool is_first = backlog_.first_of(call.preamble.function) == nullptr;
  backlog_.push(call);
  if (is_first) drain_backlog();
}

bool OutgoingCalls::fails_peers_limits(Call& call) {
  try {
    transport::check_outgoing(call.frame, link_.peer_intake());
    return false;
  } catch (const SerializationError& error) {
    fail<SerializationError>(Ref<Call>::to(call), fmt::format("was not sent: {}", error.what()));
    return true;
  }
}

// Ids are given out here, so that the peer sees no gap for a call that never left the backlog.
void OutgoingCalls::dispatch(Call& call, Duration remaining, bool more) {
  assert(call.id == 0 && !call.ready());
  if (fails_peers_limits(call)) return;
  call.frame.ticket = call.preamble.id = call.id = ++last_id_;
  if (call.timeout != kNoTimeout) {
    const auto microseconds = std::chrono::duration_cast<std::chrono::microseconds>(remaining).count();
    call.preamble.remaining_us = static_cast<std::uint64_t>(std::max<std::int64_t>(microseconds, 1));
  }
  if (!overdrafts_wanted_.empty()) {
    if (const auto asked = overdrafts_wanted_.find(call.preamble.function); asked != overdrafts_wanted_.end())
      asked->second = call.id;
  }
  calls_.insert(call);
  call.retain();
  account_.spend(call.charge);
  if (call.is_one_way()) {
    ++one_ways_sent_;
    if (one_way_names_.size() < kMaxOneWayNames)
      one_way_names_.try_emplace(call.preamble.function, call.function);
  }
  if (call.refs) link_.references().hold(Kind::request_references_held, call.id, *call.refs);
  call.held = true;
  const std::size_t buffers = call.frame.buffer_count();
  const bool is_written = link_.transmit(call.preamble, call.frame, more);
  call.timing.account->made.add_sent(call.preamble, buffers);
  was_last_call_held_ = !is_written;
  if (is_written) on_request_written(call);
}

void OutgoingCalls::dispatch_from_backlog(Call& call, core::Time now) {
  const Ref<Call> taken = backlog_.take(call);
  if (link_.tracer() != nullptr) link_.stats().trace_backlog(call, now);
  dispatch(call, call.deadline - now);
  if (!call.frame.parts.empty()) link_.after_unlock().frames.push_back(std::move(call.frame));
}

void OutgoingCalls::drain_backlog() {
  const core::Time now = core::Clock::now();
  while (link_.connection() && !backlog_.empty()) {
    Call* const nested = backlog_.first_such(
        [&](const Call& first) { return first.nested && first.preamble.function != kFlushId; });
    Call& call = nested != nullptr ? *nested : backlog_.oldest();
    if (nested == nullptr && !account_.admits(call.charge) && !detail::is_internal(call.function)) {
      if (const auto total = account_.ask_for(call.charge)) link_.notify(Kind::credit_wanted, *total);
      backlog_.for_each_function([&](std::uint64_t function) { ask_for_overdraft(function); });
      break;
    }
    dispatch_from_backlog(call, now);
  }
  if (room_) std::exchange(room_, {})->finish();
}

// The calls that hold the credit may be waiting for this very function.
void OutgoingCalls::ask_for_overdraft(std::uint64_t function) {
  if (function != kFlushId && overdrafts_wanted_.try_emplace(function, 0).second)
    link_.notify(Kind::overdraft_wanted, last_id_, function);
}

// Calls of that function may have gone since the question, and hold credit now.
void OutgoingCalls::on_overdraft(std::uint64_t function, std::uint64_t last_seen) {
  const auto asked = overdrafts_wanted_.extract(function);
  Call* call = backlog_.first_of(function);
  if (asked && call != nullptr && asked.mapped() <= last_seen)
    dispatch_from_backlog(*call, core::Clock::now());
  drain_backlog();
}

void OutgoingCalls::on_written(std::uint64_t ticket) {
  if (Call* call = calls_.find(ticket)) on_request_written(*call);
}

void OutgoingCalls::on_one_ways_finished(std::uint64_t total) noexcept {
  one_ways_confirmed_ = std::clamp(total, one_ways_confirmed_, std::max(one_ways_confirmed_, one_ways_sent_));
}

void OutgoingCalls::add_to(PeerStats& stats, StatsByFunction& by_function) const {
  const core::Time now = core::Clock::now();
  const std::vector<Call*> waiting = backlog_.list();
  stats.backlog_calls += waiting.size();
  stats.backlog_bytes += backlog_.bytes();
  for (const std::vector<Call*>& calls : {waiting, calls_.list()}) {
    for (const Call* call : calls) by_function.add_open_call(call->timing, &FunctionCounters::made, now);
  }
}

void OutgoingCalls::on_request_written(Call& call) {
  call.held = call.borrows = false;
  if (call.is_one_way()) finish(take_call(call.id));
}

// The call is unknown if it has timed out.
void OutgoingCalls::on_reply(const serde::Preamble& preamble, Frame& frame) {
  Ref<MessageReferences> refs;
  if (preamble.extension_bytes != 0)
    refs = link_.references().receive(Kind::reply_references_held, preamble, frame);
  if (const auto total = receipts_.on_read(preamble.body_bytes)) link_.notify(Kind::receipt, *total);
  Call* call = calls_.find(preamble.id);
  if (call == nullptr) return link_.after_unlock().frames.push_back(std::move(frame));
  if (call->held) (*link_.connection())->detach(call->id);
  call->preamble = preamble;
  call->frame = std::move(frame);
  call->refs = std::move(refs);
  link_.stats().on_reply(*call);
  finish(take_call(call->id));
}

void OutgoingCalls::on_one_way_failure(const serde::Preamble& preamble, const Frame& frame) {
  const auto name = one_way_names_.find(preamble.function);
  const std::string function =
      name != one_way_names_.end() ? name->second : fmt::format("#{:x}", preamble.function);
  link_.stats().on_one_way_failure(preamble.function, function);
  try {
    decode_failure(frame).raise(
        fmt::format("one-way call of '{}' on {}", core::escaped_name(function), link_.peer()));
  } catch (const Error& error) {
    count_failed_sends(1, error.what());
  }
}

// Returns whether the request will never arrive. Either way, its memory is not read again.
bool OutgoingCalls::withdraw(Call& call) {
  if (!call.held) return false;
  std::vector<Frame>& dropped = link_.after_unlock().frames;
  if (!(*link_.connection())->cancel(call.id, dropped)) return false;
  link_.references().drop(Kind::request_references_held, call.id);
  link_.notify(Kind::withdrawal, call.id, account_.share(call.charge));
  return true;
}

void OutgoingCalls::time_out(Call& call) {
  const bool withdrawn = withdraw(call);
  const std::uint64_t id = call.id;
  Ref<Call> taken = take_call(id);
  if (call.is_one_way()) {
    // It will arrive, and the peer reports what becomes of it.
    if (!withdrawn) return finish(std::move(taken));
    --one_ways_sent_;
  }
  fail<TimeoutError>(std::move(taken),
                     fmt::format("timed out after {:g} s, and {}", core::seconds(call.timeout),
                                 withdrawn ? "was not fully sent" : "may have run"),
                     !withdrawn);
  // The peer's own deadline is later by the time that the request took to reach it.
  if (!withdrawn) link_.notify(Kind::cancellation, id);
}

void OutgoingCalls::count_failed_sends(std::uint64_t count, std::string warning) {
  link_.stats().on_failed_sends(count);
  link_.after_unlock().warnings.push_back(std::move(warning));
}

void OutgoingCalls::fail_backlog(const std::string& reason) {
  for (Ref<Call>& call : backlog_.take_if([](const Call&) { return true; }))
    fail_as_lost(std::move(call), reason);
  if (room_) std::exchange(room_, {})->finish();
}

void OutgoingCalls::on_close(const std::string& reason) {
  for (Call* call : calls_.list()) {
    if (call->is_one_way()) --one_ways_sent_;
    fail_as_lost(take_call(call->id), reason);
  }
  fail_backlog(reason);
  assert(calls_.empty() && backlog_.bytes() == 0);
  if (!account_.settled() && one_ways_sent_ > one_ways_confirmed_) {
    const std::uint64_t count = one_ways_sent_ - one_ways_confirmed_;
    count_failed_sends(
        count, fmt::format("{} one-way calls on {} may not have run: {}", count, link_.peer(), reason));
  }
}

}  // namespace tensorcall::rpc
