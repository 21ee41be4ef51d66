#include "rpc/link/link.h"

#include <algorithm>

#include "rpc/engine.h"
#include "rpc/message/failure.h"

namespace tensorcall::rpc {
namespace {

using serde::Kind;

// Frames taken in before the lock is released and their handlers get to run.
constexpr int kFramesPerPoll = 64;

void count(PeerStats::Direction& direction, const serde::Preamble& preamble) noexcept {
  if (preamble.kind <= Kind::reply) ++direction.messages_by_mode[static_cast<std::size_t>(preamble.mode)];
}

}  // namespace

Link::Link(std::shared_ptr<Engine> engine, std::string peer, int peer_rank, Control control,
           std::uint64_t peer_incarnation)
    : engine_(std::move(engine)),
      peer_(std::move(peer)),
      peer_rank_(peer_rank),
      peer_incarnation_(peer_incarnation),
      control_(std::move(control)),
      tracer_(control_.on_message ? nullptr : engine_->tracer().get()),
      replies_(engine_->credit_bytes()) {}

void Link::attach(std::unique_ptr<Connection> connection, const PeerLimits& peer_limits) noexcept {
  locked([&] {
    if (closed()) return;
    peer_intake_.limits = peer_limits.limits;
    own_tag_ = peer_limits.own_tag;
    peer_tag_ = peer_limits.peer_tag;
    heard_ = true;
    engine_->beat_for(peer_limits.heartbeat_timeout);
    account_ = CreditAccount(peer_limits.credit_bytes);
    receipts_ = ReplyReceipts(peer_limits.credit_bytes);
    send_allocator_ = connection->send_allocator();
    has_send_allocator_.store(true, std::memory_order_release);
    connection_.emplace(engine_->poller(), weak_from_this(), std::move(connection));
    if (watchers_ != 0) connection_->disarm();
    if (control_.on_open) control_.on_open(*this);
    drain_backlog();
  });
}

void Link::close(const std::string& reason) noexcept {
  locked([&] { shut(reason); });
}

void Link::send_control(std::string_view message) noexcept {
  locked([&] {
    if (!connection_) return;
    serde::Preamble preamble{.kind = Kind::control, .id = ++controls_sent_};
    Frame frame;
    encode_bytes(message, preamble, frame);
    transmit(preamble, frame, false);
  });
}

void Link::maintain() noexcept {
  locked([&] {
    if (!connection_) return;
    if (credit_.has_news() || one_ways_reported_ != one_ways_finished_) return_credit();
    (*connection_)->trim();
    calls_.trim();
    unanswered_.trim();
  });
}

const Connection::Allocator& Link::send_allocator() const noexcept {
  static const Connection::Allocator kNone;
  return has_send_allocator_.load(std::memory_order_acquire) ? send_allocator_ : kNone;
}

void Link::unlock() noexcept {
  Call* finished = std::exchange(finished_, nullptr);
  const std::unique_ptr<AfterUnlock> after_unlock = std::move(after_unlock_);
  mutex_.unlock();
  if (after_unlock) {
    for (const std::string& warning : after_unlock->warnings)
      engine_->logger().log(LogLevel::warning, "{}", warning);
  }
  while (finished != nullptr) std::exchange(finished, finished->next)->release();
}

Link::AfterUnlock& Link::after_unlock() {
  if (!after_unlock_) after_unlock_ = std::make_unique<AfterUnlock>();
  return *after_unlock_;
}

Link::Activity Link::move_frames() {
  if (!connection_) return Activity::none;
  Activity activity = Activity::none;
  if (!batch_.empty()) batch_.on_flush(core::Clock::now());
  if ((*connection_)->flush(written_)) {
    ++write_steps_;
    activity = Activity::bulk;
  }
  if (!written_.empty()) retire_written();
  const Intake& intake = control_.on_message ? engine_->control_intake() : engine_->intake();
  for (int frames = 0; frames < kFramesPerPoll; ++frames) {
    Frame frame;
    const Connection::Step step = (*connection_)->receive(frame, intake);
    if (step == Connection::Step::idle) break;
    heard_ = true;
    if (step == Connection::Step::progress) return Activity::bulk;
    connection_->on_frame();
    const serde::Preamble preamble = serde::read_preamble(frame);
    activity = std::max(activity, preamble.kind <= Kind::one_way ? Activity::requests : Activity::replies);
    receive(preamble, frame);
  }
  return activity;
}

void Link::retire_written() {
  for (Frame& frame : written_) {
    if (const auto answer = answers_held_.extract(frame.ticket)) {
      answer.mapped().written->finish();
    } else if (Call* call = calls_.find(frame.ticket)) {
      on_request_written(*call);
    }
    after_unlock().frames.push_back(std::move(frame));
  }
  written_.clear();
}

void Link::receive(const serde::Preamble& preamble, Frame& frame) {
  count(stats_.received, preamble);
  if (tracer_ != nullptr)
    tracer_->bytes_received.fetch_add(sizeof preamble + preamble.body_bytes, std::memory_order_relaxed);
  switch (preamble.kind) {
    case Kind::request:
    case Kind::one_way:
      on_request(preamble, frame);
      break;
    case Kind::reply:
    case Kind::failure:
      on_reply(preamble, frame);
      if (const auto total = receipts_.on_read(preamble.body_bytes)) notify(Kind::receipt, *total);
      break;
    case Kind::one_way_failure:
      on_one_way_failure(preamble, frame);
      break;
    case Kind::withdrawal:
      on_withdrawal(preamble);
      break;
    case Kind::credit:
      one_ways_confirmed_ =
          std::clamp(preamble.id, one_ways_confirmed_, std::max(one_ways_confirmed_, one_ways_sent_));
      break;
    case Kind::credit_wanted:
      credit_.on_asked(preamble.id);
      if (credit_.is_due()) return_credit();
      break;
    case Kind::control:
      if (control_.on_message) on_control(preamble.id, frame);
      break;
    case Kind::heartbeat:
      break;
    case Kind::cancellation:
      if (Answer* answer = unanswered_.find(preamble.id)) answer->cancel();
      break;
    case Kind::leaving:
      on_leaving();
      break;
    case Kind::drained:
      peer_is_drained_ = true;
      break;
    case Kind::receipt:
      on_receipt(preamble.id);
      break;
    case Kind::request_references_held:
    case Kind::reply_references_held:
      unacknowledged_.erase({preamble.kind, preamble.id});
      break;
  }
  if (account_.on_returned(preamble.credit) && !backlog_.empty()) drain_backlog();
}

// News would overtake the roster of a large group, which it amends.
void Link::on_control(std::uint64_t id, const Frame& frame) {
  early_controls_.emplace(id, bytes_of(frame));
  while (auto next = early_controls_.extract(controls_received_ + 1)) {
    ++controls_received_;
    control_.on_message(*this, std::move(next.mapped()));
  }
}

// Returns whether the connection is done with the frame.
bool Link::transmit(serde::Preamble& preamble, Frame& frame, bool more) {
  preamble.credit = credit_.total();
  serde::write_preamble(preamble, frame);
  count(stats_.sent, preamble);
  if (preamble.kind <= Kind::reply) last_bytes_sent_.store(preamble.body_bytes, std::memory_order_relaxed);
  const bool done =
      tracer_ == nullptr ? (*connection_)->send(frame, more) : traced_send(preamble, frame, more);
  // A frame that is held may be withdrawn, or be slow, so the credit in it does not count as returned.
  done ? credit_.mark_told() : break_streak();
  return done;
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
  if (connection_) {
    (*connection_)->halt();
    const Connection::Traffic traffic = (*connection_)->traffic();
    stats_.sent.wire_bytes = traffic.sent;
    stats_.received.wire_bytes = traffic.received;
    after_unlock().connection = connection_->release();
    connection_.reset();
  }
  hand_over_unacknowledged();
  fail_all(reason);
  for (const auto& [ticket, answer] : std::exchange(answers_held_, {})) answer.written->finish();
  if (receipt_) std::exchange(receipt_, {})->finish();
  after_unlock().requests = std::exchange(parked_, {});
  resume_paused();
  if (control_.on_close) control_.on_close(*this, reason);
}

}  // namespace tensorcall::rpc
