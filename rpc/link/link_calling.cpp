// The caller's half of a link: the backlog, the calls in flight and their deadlines.

#include <algorithm>

#include <fmt/core.h>

#include "core/os/interruption.h"
#include "core/trace/text.h"
#include "rpc/engine.h"
#include "rpc/link/link.h"
#include "rpc/message/failure.h"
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

std::uint64_t bytes_on_host(const Frame& frame) noexcept {
  std::uint64_t total = frame.head.size();
  for (const Frame::Part& part : frame.parts) total += core::is_on_device(part) ? 0 : part.buffer.size();
  return total;
}

}  // namespace

// `what` continues a sentence that begins with the call's description.
template <class ErrorType>
void Link::fail(Ref<Call> call, const std::string& what, bool may_have_run) {
  const std::string message =
      fmt::format("the {}{} {}", call->is_one_way() ? "one-way " : "", call->describe(), what);
  if (call->is_one_way()) count_failed_sends(1, message);
  count_end(*call, true);
  after_unlock().frames.push_back(std::move(call->frame));
  call->refs = {};
  // On its own line, so that no temporary shares the text once another thread can see it.
  std::exception_ptr error = std::make_exception_ptr(ErrorType(message, may_have_run));
  call->fail(std::move(error));
  call->next = finished_;
  finished_ = call.leak();
}

void Link::fail_as_lost(Ref<Call> call, const std::string& reason) {
  const bool was_sent = call->id != 0;
  fail<PeerLostError>(std::move(call),
                      fmt::format("failed, and {}: {}", was_sent ? "may have run" : "was not sent", reason),
                      was_sent);
}

// Under the lock, so that a continuation is queued before the link can look idle. The call itself may hold
// the last reference to a result, and is released later.
void Link::finish(Ref<Call> call) noexcept {
  count_end(*call, call->preamble.kind == Kind::failure);
  if (call->has_listener()) break_streak();
  call->finish();
  call->next = finished_;
  finished_ = call.leak();
}

// A blocking call is never refused: its thread bounds how many there can be.
void Link::call(Call& call) noexcept {
  const Scheduler::Waiting waiting;
  locked([&] {
    count_call(call);
    begin_wait();
    submit(call);
  });
  spin_then_sleep(call, kNoTimeout);
}

void Link::call_async(Call& call) noexcept {
  locked([&] {
    count_call(call);
    if (has_room_for(call)) {
      // The connection would copy it to the heap, which may keep a whole burst for ever.
      if (was_last_call_held_ && std::exchange(call.may_change, false))
        engine_->capturer().capture_for(send_allocator_, call.frame, {});
      submit(call, may_put_off());
      return capture_unsent(call);
    }
    fail<OverloadedError>(
        Ref<Call>::to(call),
        fmt::format("was not sent: {} bytes are waiting for that peer already. Wait for earlier "
                    "calls, or raise backlog_bytes",
                    backlog_bytes_));
  });
}

bool Link::would_accept(const Call& call) noexcept {
  bool has_room = false;
  locked([&] { has_room = has_room_for(call); });
  return has_room;
}

bool Link::has_room_to_retain(const Call& call) const noexcept {
  return fits_credit_and_backlog(retained_bytes_.load(std::memory_order_relaxed), call.frame.size());
}

// One message alone always fits.
bool Link::fits_credit_and_backlog(std::int64_t held, std::uint64_t more) const noexcept {
  const std::uint64_t wanted = static_cast<std::uint64_t>(held) + more;
  return held == 0 || wanted <= engine_->credit_bytes() ||
         wanted - engine_->credit_bytes() <= engine_->backlog_bytes();
}

void Link::refuse_to_retain(Call& call) noexcept {
  locked([&] {
    count_call(call);
    fail<OverloadedError>(
        Ref<Call>::to(call),
        fmt::format("was not sent: calls to that peer that may be retried hold {} bytes already. Wait for "
                    "earlier calls, borrow the tensors, or raise backlog_bytes",
                    retained_bytes_.load(std::memory_order_relaxed)));
  });
}

// The caller still holds the arguments, so this runs no deleter.
void Link::capture_unsent(Call& call) {
  if (!call.may_change || call.ready()) return;
  if (call.held) return (*connection_)->detach(call.id);
  if (call.id == 0) engine_->capturer().capture_for(send_allocator_, call.frame, {});
}

void Link::send(Call& call, Duration patience) noexcept {
  core::Time give_up = core::after(patience);
  const bool large = bytes_on_host(call.frame) > kCopyRatherThanWait;
  for (Ref<detail::Pending> room;;) {
    locked([&] {
      if (!std::exchange(room, {})) count_call(call);
      if (has_room_for(call)) return submit(call);
      if (core::Clock::now() >= give_up)
        return fail<OverloadedError>(Ref<Call>::to(call), "was not sent: the backlog stayed full");
      room = on_backlog_change();
    });
    if (!room) break;
    if (!room->sleep(give_up - core::Clock::now())) give_up = core::Clock::now();
  }
  if (call.ready()) return;
  if (large && leaves_backlog(call, give_up)) wait_while_writing(call);
  end_borrow(call);
}

// Returns false if the call is still there at the deadline.
bool Link::leaves_backlog(Call& call, core::Time deadline) noexcept {
  while (true) {
    Ref<detail::Pending> shrunk;
    locked([&] {
      if (call.id == 0 && !call.ready()) shrunk = on_backlog_change();
    });
    if (!shrunk) return true;
    if (!shrunk->sleep(deadline - core::Clock::now())) return false;
  }
}

Ref<detail::Pending> Link::on_backlog_change() {
  if (!room_) room_ = detail::make_ref<detail::Pending>();
  return room_;
}

void Link::end_borrow(Call& call) noexcept {
  locked([&] {
    if (call.ready() || !std::exchange(call.borrows, false)) return;
    if (call.held) return (*connection_)->detach(call.id);
    engine_->stage(call.frame, core::Staging::at_once);
    Frame& replaced = after_unlock().frames.emplace_back();
    for (Frame::Part& part : call.frame.parts) {
      if (core::is_on_device(part) || !is_borrowed(part.buffer, call)) continue;
      replaced.parts.push_back({std::exchange(part.buffer, Buffer::copy_of(part.buffer.bytes()))});
    }
  });
}

bool Link::cancel(Call& call) noexcept {
  bool was_open = false;
  locked([&] {
    was_open = !call.ready();
    if (!was_open) return;
    if (call.id == 0) return cancel_unsent(call);
    const bool withdrawn = withdraw(call);
    fail<CancelledError>(
        take_call(call.id),
        withdrawn ? "was cancelled, and was not fully sent" : "was cancelled, and may have run", !withdrawn);
    if (!withdrawn) notify(Kind::cancellation, call.id);
  });
  return was_open;
}

void Link::cancel_unsent(Call& call) {
  fail<CancelledError>(Ref<Call>::to(call), "was cancelled, and was not sent");
  // A task may be cancelling many, from either end.
  const auto is_it = [&](const Ref<Call>& each) { return each.get() == &call; };
  backlog_.erase(is_it(backlog_.back()) ? backlog_.end() - 1
                                        : std::find_if(backlog_.begin(), backlog_.end(), is_it));
  backlog_bytes_ -= call.charge;
  drain_backlog();
}

core::Time Link::expire(core::Time now) noexcept {
  core::Time next = core::kNever;
  const auto has_expired = [&](const Call& call) {
    if (call.deadline > now) next = std::min(next, call.deadline);
    return call.deadline <= now;
  };
  locked([&] {
    for (Call* call : calls_.list()) {
      if (has_expired(*call)) time_out(*call);
    }
    const auto removed = std::erase_if(backlog_, [&](const Ref<Call>& call) {
      if (!has_expired(*call)) return false;
      backlog_bytes_ -= call->charge;
      fail<TimeoutError>(
          call, fmt::format("timed out after {:g} s, and was not sent: {}", core::seconds(call->timeout),
                            connection_ ? "the peer is still busy with earlier calls"
                                        : "the peer has not accepted a connection"));
      return true;
    });
    if (removed != 0) drain_backlog();
  });
  return next;
}

std::optional<std::uint64_t> Link::activity_if_idle() noexcept {
  std::optional<std::uint64_t> activity;
  locked([&] {
    if (is_idle()) activity = last_id_;
  });
  return activity;
}

bool Link::has_unconfirmed_sends() noexcept {
  bool has_some = false;
  locked([&] {
    has_some = !closed() &&
               (one_ways_sent_ > one_ways_confirmed_ ||
                std::ranges::any_of(backlog_, [](const Ref<Call>& call) { return call->is_one_way(); }));
  });
  return has_some;
}

void Link::confirm_sends() noexcept {
  locked([&] { one_ways_confirmed_ = one_ways_sent_; });
}

std::size_t Link::awaited_calls() noexcept {
  std::size_t count = 0;
  locked([&] {
    count = calls_.list().size() + backlog_.size();
    for (const Answer* answer : unanswered_.list()) count += answer->cancelled() ? 0 : 1;
  });
  return count;
}

// If only credit is missing, this asks for it.
bool Link::is_idle() {
  if (!calls_.empty() || !backlog_.empty() || !unacknowledged_.empty()) return false;
  if (closed() || account_.settled()) return true;
  if (const auto total = account_.ask_for_all()) notify(Kind::credit_wanted, *total);
  return false;
}

bool Link::has_room_for(const Call& call) const noexcept {
  return backlog_.empty() || backlog_bytes_ + charge_for(call.frame) <= engine_->backlog_bytes();
}

// Calls that are queued for a serial function hold their credit, and the running one may be waiting for this
// very call. So a nested call goes without credit; the threads that wait for such calls bound them. It only
// keeps behind calls of its own function, whose order may matter.
bool Link::may_go_now(const Call& call) const noexcept {
  if (!connection_) return false;
  if (backlog_.empty() && account_.admits(call.charge)) return true;
  return call.nested && std::none_of(backlog_.begin(), backlog_.end(), [&](const Ref<Call>& earlier) {
           return earlier->preamble.function == call.preamble.function;
         });
}

// A request waits for others only if a thread is about to poll.
bool Link::may_put_off() const noexcept {
  if (!batch_.may_grow(calls_.size())) return false;
  const Scheduler& scheduler = engine_->scheduler();
  return lingers_ || (scheduler.has_queued() && scheduler.owns_current_thread());
}

void Link::submit(Call& call, bool more) {
  streak_.on_call();
  if (closed() || peer_is_leaving_)
    return fail_as_lost(Ref<Call>::to(call), closed() ? close_reason_ : kLeaving);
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
  engine_->expect_deadline(call.deadline);
  if (at_once) {
    batch_.on_request(more, call.timing.start);
    // The caller still holds the arguments, so this runs no deleter.
    if (!call.ready()) call.frame.parts.clear();
    return;
  }
  break_streak();
  backlog_.push_back(Ref<Call>::to(call));
  backlog_bytes_ += call.charge;
  if (backlog_.size() == 1) drain_backlog();
}

// Ids are given out here, so that the peer sees no gap for a call that never left the backlog.
void Link::dispatch(Call& call, Duration remaining, bool more) {
  try {
    transport::check_outgoing(call.frame, peer_intake_);
  } catch (const SerializationError& error) {
    return fail<SerializationError>(Ref<Call>::to(call), fmt::format("was not sent: {}", error.what()));
  }
  call.frame.ticket = call.preamble.id = call.id = ++last_id_;
  if (call.timeout != kNoTimeout) {
    const auto microseconds = std::chrono::duration_cast<std::chrono::microseconds>(remaining).count();
    call.preamble.remaining_us = static_cast<std::uint64_t>(std::max<std::int64_t>(microseconds, 1));
  }
  calls_.insert(call);
  call.retain();
  account_.spend(call.charge);
  if (call.is_one_way()) {
    ++one_ways_sent_;
    if (one_way_names_.size() < kMaxOneWayNames)
      one_way_names_.try_emplace(call.preamble.function, call.function);
  }
  if (call.refs) hold_until_acknowledged(Kind::request_references_held, call.id, *call.refs);
  call.held = true;
  const std::size_t buffers = call.frame.buffer_count();
  const bool is_written = transmit(call.preamble, call.frame, more);
  call.timing.account->made.add_sent(call.preamble, buffers);
  was_last_call_held_ = !is_written;
  if (is_written) on_request_written(call);
}

void Link::drain_backlog() {
  const core::Time now = core::Clock::now();
  while (connection_ && !backlog_.empty()) {
    if (!account_.admits(backlog_.front()->charge)) {
      if (const auto total = account_.ask_for(backlog_.front()->charge)) notify(Kind::credit_wanted, *total);
      break;
    }
    const Ref<Call> call = std::move(backlog_.front());
    backlog_.pop_front();
    backlog_bytes_ -= call->charge;
    if (tracer_ != nullptr) {
      tracer_->record({.type = core::TraceEvent::Type::flight,
                       .category = core::Category::queue,
                       .name = "backlog",
                       .function = call->function,
                       .start = call->timing.start,
                       .end = now,
                       .id = reinterpret_cast<std::uintptr_t>(call.get()),
                       .peer = peer_rank_});
    }
    dispatch(*call, call->deadline - now);
    if (!call->frame.parts.empty()) after_unlock().frames.push_back(std::move(call->frame));
  }
  if (room_) std::exchange(room_, {})->finish();
}

void Link::on_request_written(Call& call) {
  call.held = call.borrows = false;
  if (call.is_one_way()) finish(take_call(call.id));
}

// The call is unknown if it has timed out.
void Link::on_reply(const serde::Preamble& preamble, Frame& frame) {
  Ref<MessageReferences> refs;
  if (preamble.extension_bytes != 0) refs = unload(Kind::reply_references_held, preamble, frame);
  Call* call = calls_.find(preamble.id);
  if (call == nullptr) return after_unlock().frames.push_back(std::move(frame));
  if (call->held) (*connection_)->detach(call->id);
  call->preamble = preamble;
  call->frame = std::move(frame);
  call->refs = std::move(refs);
  count_reply(*call);
  finish(take_call(call->id));
}

void Link::on_one_way_failure(const serde::Preamble& preamble, const Frame& frame) {
  const auto name = one_way_names_.find(preamble.function);
  const std::string function =
      name != one_way_names_.end() ? name->second : fmt::format("#{:x}", preamble.function);
  counters_.of(preamble.function, function).made.add_error();
  try {
    decode_failure(frame).raise(
        fmt::format("one-way call of '{}' on {}", core::escaped_name(function), peer_));
  } catch (const Error& error) {
    count_failed_sends(1, error.what());
  }
}

// Returns whether the request will never arrive. Either way, its memory is not read again.
bool Link::withdraw(Call& call) {
  if (!call.held) return false;
  std::vector<Frame>& dropped = after_unlock().frames;
  if (!(*connection_)->cancel(call.id, dropped)) return false;
  unacknowledged_.erase({Kind::request_references_held, call.id});
  notify(Kind::withdrawal, call.id, account_.share(call.charge));
  return true;
}

void Link::time_out(Call& call) {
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
  if (!withdrawn) notify(Kind::cancellation, id);
}

void Link::count_failed_sends(std::uint64_t count, std::string warning) {
  stats_.failed_sends += count;
  after_unlock().warnings.push_back(std::move(warning));
}

void Link::fail_backlog(const std::string& reason) {
  for (Ref<Call>& call : std::exchange(backlog_, {})) fail_as_lost(std::move(call), reason);
  backlog_bytes_ = 0;
  if (room_) std::exchange(room_, {})->finish();
}

void Link::fail_all(const std::string& reason) {
  for (Call* call : calls_.list()) {
    if (call->is_one_way()) --one_ways_sent_;
    fail_as_lost(take_call(call->id), reason);
  }
  fail_backlog(reason);
  if (!account_.settled() && one_ways_sent_ > one_ways_confirmed_) {
    const std::uint64_t count = one_ways_sent_ - one_ways_confirmed_;
    count_failed_sends(count,
                       fmt::format("{} one-way calls on {} may not have run: {}", count, peer_, reason));
  }
}

}  // namespace tensorcall::rpc
