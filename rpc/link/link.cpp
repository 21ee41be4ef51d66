#include "rpc/link/link.h"

#include <algorithm>

#include "core/os/interruption.h"
#include "rpc/engine.h"
#include "rpc/link/waiter.h"
#include "rpc/message/failure.h"
#include "rpc/progress/timing.h"

namespace tensorcall::rpc {
namespace {

using serde::Kind;

// Frames taken in before the lock is released and their handlers get to run.
constexpr int kFramesPerPoll = 64;
// What a core copies in about the default time of a spin.
constexpr std::int64_t kBytesPerSpin = std::int64_t{200} << 10;
// Past this many spins, a wake-up is a small part of the wait.
constexpr std::int64_t kMostSpins = 20;

}  // namespace

Link::Link(std::shared_ptr<Engine> engine, std::string peer, int peer_rank, Control control,
           std::uint64_t peer_incarnation)
    : engine_(std::move(engine)),
      peer_(std::move(peer)),
      peer_rank_(peer_rank),
      peer_incarnation_(peer_incarnation),
      control_(std::move(control)),
      stats_(control_.is_used() ? nullptr : engine_->tracer().get(), peer_rank),
      incoming_(*this, engine_->credit_bytes()) {}

void Link::attach(std::unique_ptr<Connection> connection, const PeerLimits& peer_limits,
                  transport::BulkRoutes routes) noexcept {
  locked([&] {
    if (closed()) return;
    peer_intake_.limits = peer_limits.limits;
    send_allocator_ = connection->send_allocator();
    stats_.set_tags(peer_limits.own_tag, peer_limits.peer_tag);
    liveness_.on_bytes();
    engine_->beat_for(peer_limits.heartbeat_timeout);
    connection_.emplace(engine_->poller(), weak_from_this(), std::move(connection), std::move(routes));
    is_in_memory_ = connection_->wake_word() != nullptr;
    has_peer_limits_.store(true, std::memory_order_release);
    if (control_.callbacks().on_open) control_.callbacks().on_open(*this);
    outgoing_.on_open(peer_limits.credit_bytes);
  });
}

void Link::close(const std::string& reason) noexcept {
  locked([&] { shut(reason); });
}

void Link::send_control(std::string_view message) noexcept {
  locked([&] {
    if (!connection_) return;
    serde::Preamble preamble{.kind = Kind::control, .id = control_.next_id()};
    Frame frame;
    encode_bytes(message, preamble, frame);
    transmit(preamble, frame, false);
  });
}

void Link::maintain() noexcept {
  locked([&] {
    if (!connection_) return;
    incoming_.maintain();
    outgoing_.maintain();
    (*connection_)->trim();
  });
}

void Link::add_stats(PeerStats& stats, StatsByFunction& by_function) noexcept {
  locked([&] {
    stats_.add_to(stats, by_function, connection_ ? (*connection_)->traffic() : Connection::Traffic());
    if (connection_) std::ranges::move((*connection_)->lanes(), std::back_inserter(stats.lanes));
    outgoing_.add_to(stats, by_function);
    incoming_.add_to(by_function);
  });
}

const Connection::Allocator& Link::send_allocator() const noexcept {
  static const Connection::Allocator kNone;
  return has_peer_limits() ? send_allocator_ : kNone;
}

[[gnu::hot]] bool Link::wait(detail::Pending& result, Duration timeout) noexcept {
  Waiter waiter(*this, result);
  locked([&] { waiter.begin(); });
  return waiter.wait(timeout);
}

void Link::wait_while_writing(detail::Pending& result) noexcept {
  std::uint64_t before = 0;
  std::uint64_t after = 0;
  locked([&] { after = write_steps_; });
  do {
    before = after;
    if (wait(result, kStall)) return;
    locked([&] { after = write_steps_; });
  } while (after != before && !core::Interruption::requested());
}

void Link::detach(std::uint64_t ticket) noexcept {
  for (bool is_done = false; !is_done;)
    locked([&] { is_done = !connection_ || (*connection_)->detach_some(ticket); });
}

Link::AfterUnlock& Link::after_unlock() {
  assert(mutex_.is_held());
  if (!after_unlock_) after_unlock_ = std::make_unique<AfterUnlock>();
  return *after_unlock_;
}

// Long enough for the peer to answer, and to copy as much as was last sent to it.
Duration Link::full_spin() const noexcept {
  const auto bytes = static_cast<std::int64_t>(last_bytes_sent_.load(std::memory_order_relaxed));
  return engine_->spin() * std::min(1 + bytes / kBytesPerSpin, kMostSpins);
}

[[gnu::hot]] void Link::unlock() noexcept {
  try {
    ownership_.settle(connection_);
  } catch (const std::exception& error) {
    shut(error.what());
  }
  Call* finished = std::exchange(finished_, nullptr);
  std::unique_ptr<AfterUnlock> rest = std::move(after_unlock_);
  mutex_.unlock();
  if (rest) finish_unlocking(std::move(rest));
  while (finished != nullptr) std::exchange(finished, finished->next)->release();
}

// Deleters and log sinks may block, so a worker runs them as a task and not while it polls.
void Link::finish_unlocking(std::unique_ptr<AfterUnlock> rest) noexcept {
  auto finish = [engine = engine_, rest = std::move(rest)]() mutable {
    for (const std::string& warning : rest->warnings) engine->logger().log(LogLevel::warning, "{}", warning);
    rest.reset();
  };
  Scheduler::is_polling() ? engine_->scheduler().post_urgent(detail::make_task(std::move(finish))) : finish();
}

// A wake-up comes once, and from a thread that may still hold the lock, so only a spinning worker defers.
[[gnu::hot]] Pollable::Found Link::poll(Cause cause) noexcept {
  Found found = Found::nothing;
  if (cause != Cause::spinning) {
    locked([&] {
      if (connection_) connection_->on_wakeup(cause);
      found = pump();
    });
  } else if (!ownership_.has_caller()) {
    if_unlocked([&] {
      found = pump();
      if (found != Found::nothing) workers_budget_.on_success();
    });
  }
  return found;
}

[[gnu::hot]] bool Link::acquire(bool is_spinning) noexcept {
  bool is_taken = false;
  if ((engine_->spin() == Duration::zero() && !is_spinning) || is_for_control()) return false;
  locked([&] {
    is_taken = connection_ && (is_spinning || workers_budget_.begin()) && ownership_.take_for_worker();
  });
  return is_taken;
}

[[gnu::hot]] void Link::release(bool was_silent) noexcept {
  locked([&] {
    ownership_.release_by_worker();
    if (was_silent) workers_budget_.on_sleep();
  });
}

// The worker stands in the place of a caller, whose result never comes.
[[gnu::hot]] Pollable::Found Link::sleep_on(ConnectionSleep& sleep, core::Time until,
                                            bool& is_acquired) noexcept {
  const detail::Pending never;
  Ownership::Caller sleeper{never, sleep};
  locked([&] {
    if (std::exchange(is_acquired, false)) ownership_.release_by_worker();
    if (!connection_ || ownership_.has_worker() || ownership_.has_caller() || ownership_.is_leased()) return;
    ownership_.take(sleeper);
    sleep.begin(*connection_);
  });
  const bool is_ready = sleep.is_on() && sleep.sleep(until) == ConnectionSleep::End::descriptor_ready;
  Found found = Found::nothing;
  locked([&] {
    sleep.end();
    ownership_.release(sleeper);
    if (is_ready && connection_) (*connection_)->on_ready();
    found = pump();
    is_acquired = found >= Found::requests && ownership_.take_for_worker();
  });
  return found;
}

bool Link::on_tick(core::Time now) noexcept {
  bool wants_next = true;
  if_unlocked([&] { wants_next = ownership_.on_tick(now); });
  return wants_next;
}

[[gnu::hot]] Pollable::Found Link::move_frames() {
  if (!connection()) return Found::nothing;
  Found found = Found::nothing;
  outgoing_.joining().on_flush();
  if ((*connection_)->flush(written_)) {
    ++write_steps_;
    found = Found::bulk;
  }
  if (!written_.empty()) retire_written();
  for (int frames = 0; frames < kFramesPerPoll; ++frames) {
    Frame frame;
    const Connection::Step step = connection_->receive(frame, intake_);
    if (step == Connection::Step::idle) break;
    liveness_.on_bytes();
    if (step == Connection::Step::progress) return Found::bulk;
    connection_->on_frame();
    const serde::Preamble preamble = serde::read_preamble(frame);
    if (preamble.kind <= Kind::failure)
      found = std::max(found, preamble.kind <= Kind::one_way ? Found::requests : Found::replies);
    receive(preamble, frame);
    // Whoever waits for this should not wait for a look at what is unlikely to be there.
    if (found == Found::replies && outgoing_.in_flight().empty()) break;
  }
  return found;
}

// Nothing is recorded for an empty poll.
Pollable::Found Link::traced_pump() {
  const core::Time start = core::Clock::now();
  const Found found = move_frames();
  if (found != Found::nothing) stats_.trace_transfer(start);
  return found;
}

void Link::retire_written() {
  for (Frame& frame : written_) {
    incoming_.on_written(frame.ticket);
    outgoing_.in_flight().on_written(frame.ticket);
    after_unlock().frames.push_back(std::move(frame));
  }
  written_.clear();
}

void Link::receive(const serde::Preamble& preamble, Frame& frame) {
  stats_.on_received(preamble);
  if (preamble.kind <= Kind::one_way) {
    ownership_.end_lease();
    incoming_.on_request(preamble, frame);
  } else if (preamble.kind == Kind::item) {
    outgoing_.in_flight().on_item(preamble, frame);
  } else if (preamble.kind <= Kind::failure) {
    outgoing_.on_reply(preamble, frame);
  } else {
    receive_notice(preamble, frame);
  }
  outgoing_.on_credit(preamble.credit);
}

void Link::receive_notice(const serde::Preamble& preamble, const Frame& frame) {
  switch (preamble.kind) {
    case Kind::one_way_failure:
      return outgoing_.one_ways().on_failure(preamble, frame);
    case Kind::credit:
      return outgoing_.one_ways().confirm(preamble.id);
    case Kind::overdraft:
      return outgoing_.on_overdraft(preamble.function, preamble.id);
    case Kind::order:
      return outgoing_.on_order(preamble.function, CallOrder::from_wire(preamble.id));
    case Kind::order_wanted:
      return incoming_.on_order_wanted(preamble.function);
    case Kind::withdrawal:
      return incoming_.on_withdrawal(preamble.id, preamble.function);
    case Kind::credit_wanted:
      return incoming_.on_credit_wanted(preamble.id);
    case Kind::overdraft_wanted:
      return incoming_.on_overdraft_wanted(preamble.function, preamble.id);
    case Kind::cancellation:
      return incoming_.on_cancellation(preamble.id);
    case Kind::demand:
      return incoming_.on_demand(preamble.id, preamble.function);
    case Kind::status_wanted:
      return engine_->inquiries().on_question(*this, preamble.id, preamble.function);
    case Kind::status:
      return outgoing_.in_flight().statuses().on_status(preamble.id, bytes_of(frame));
    case Kind::receipt:
      return incoming_.on_receipt(preamble.id);
    case Kind::leaving:
      return liveness_.on_leaving();
    case Kind::drained:
      return liveness_.on_drained();
    case Kind::request_references_held:
    case Kind::reply_references_held:
    case Kind::item_references_held:
      return references_.drop(preamble.kind, preamble.id);
    case Kind::control:
      if (is_for_control()) control_.receive(*this, preamble.id, std::string(bytes_of(frame)));
      return;
    default:  // A heartbeat has done its job by arriving.
      return;
  }
}

bool Link::transmit(serde::Preamble& preamble, Frame& frame, bool more) {
  preamble.credit = incoming_.credit().total();
  serde::write_preamble(preamble, frame);
  const core::Time start = tracer() != nullptr ? core::Clock::now() : core::Time();
  const bool is_done = connection()->send(frame, more);
  if (tracer() != nullptr) stats_.trace_send(preamble, start);
  stats_.on_sent(preamble);
  if (preamble.kind <= Kind::reply) last_bytes_sent_.store(preamble.body_bytes, std::memory_order_relaxed);
  // A frame that is held may be withdrawn, or be slow, so the credit in it does not count as returned.
  is_done ? incoming_.credit().mark_told() : ownership_.end_lease();
  return is_done;
}

void Link::notify(Kind kind, std::uint64_t id, std::uint64_t function) {
  serde::Preamble preamble{.kind = kind, .id = id, .function = function};
  Frame frame;
  frame.head.resize(sizeof preamble);
  transmit(preamble, frame, false);
}

// The connection is halted first, so the memory of the failed calls is not read again.
void Link::shut(const std::string& reason) noexcept {
  if (closed_.exchange(true, std::memory_order_relaxed)) return;
  close_reason_ = reason;
  if (connection()) {
    (*connection_)->halt();
    stats_.on_close((*connection_)->traffic());
    after_unlock().connection = connection_->release();
    connection_.reset();
  }
  references_.on_close();
  outgoing_.on_close(reason);
  incoming_.on_close();
  ownership_.end_lease();
  ownership_.settle(connection_);
  if (control_.callbacks().on_close) control_.callbacks().on_close(*this, reason);
}

}  // namespace tensorcall::rpc
