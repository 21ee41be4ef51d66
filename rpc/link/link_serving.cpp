// The callee's half of a link: requests in, and answers and credit out.

#include <algorithm>

#include "rpc/engine.h"
#include "rpc/link/link.h"

namespace tensorcall::rpc {

void Link::answer(Answer& call, serde::Preamble& preamble, Frame& frame, std::uint64_t credit,
                  const MessageReferences* refs) noexcept {
  detail::Ref<detail::Pending> written;
  std::uint64_t ticket = 0;
  bool is_far_ahead = false;
  const bool borrows = std::any_of(frame.parts.begin(), frame.parts.end(), [](const Frame::Part& part) {
    return part.buffer.is_view() || may_change(part.buffer) || core::is_on_device(part);
  });
  locked([&] {
    const Answer* awaited = unanswered_.take(preamble.id);
    const std::size_t buffers = frame.buffer_count();
    if (!connection_) return count_answer(call, preamble, buffers);
    if (awaited != nullptr) {
      replies_.on_sent(awaited->function_id(), preamble.body_bytes);
      has_paused_.store(replies_.has_paused(), std::memory_order_relaxed);
      is_far_ahead = preamble.body_bytes > ReplyWindow::kCoveredByCredit && replies_.has_paused();
    }
    if (refs != nullptr) hold_until_acknowledged(serde::Kind::reply_references_held, preamble.id, *refs);
    credit_.free(credit);
    frame.ticket = ticket = ++last_answer_ticket_;
    const bool more = !unanswered_.empty() && engine_->scheduler().has_queued();
    const bool is_on_device = borrows && core::has_device_parts(frame);
    const bool is_written = transmit(preamble, frame, more);
    count_answer(call, preamble, buffers);
    if (is_written) return;
    written = detail::make_ref<detail::Pending>();
    answers_held_[ticket] = {written, is_on_device};
    if (credit_.is_due()) return_credit();
  });
  if (!written && !is_far_ahead) return;
  // Replies need no credit, so only the cap on handlers bounds the threads and results that wait here.
  // Writing needs no other handler, so holding the place cannot deadlock.
  const Scheduler::StillRunning running;
  if (written) wait_while_writing(*written);
  if (written && !written->ready() && borrows) {
    locked([&] {
      if (connection_) (*connection_)->detach(ticket);
    });
  }
  if (is_far_ahead) wait_for_reader();
}

// Pausing a function holds up no handler that has started, and over shared memory a reply is written long
// before it is read. So past the bound, whoever replies waits for the peer, for as long as that reads.
void Link::wait_for_reader() noexcept {
  for (detail::Ref<detail::Pending> receipt;; wait_while_writing(*receipt)) {
    locked([&] {
      const bool was_in_vain = receipt && !receipt->ready();
      receipt = {};
      if (closed() || fits_credit_and_backlog(replies_.unread(), 0)) return;
      if (!was_in_vain) {
        receipt = receipt_ ? receipt_ : receipt_ = detail::make_ref<detail::Pending>();
      } else if (std::ranges::none_of(answers_held_,
                                      [](const auto& held) { return held.second.is_on_device; })) {
        // One that is on a GPU may be waiting for its stream, and not for the peer.
        has_stalled_reader_.store(true, std::memory_order_relaxed);
      }
    });
    if (!receipt) return;
  }
}

void Link::on_receipt(std::uint64_t total) {
  has_stalled_reader_.store(false, std::memory_order_relaxed);
  if (receipt_) std::exchange(receipt_, {})->finish();
  if (replies_.on_receipt(total)) resume_paused();
}

std::optional<Failure> Link::park(std::uint64_t bytes) {
  std::optional<Failure> refusal;
  if (!fits_credit_and_backlog(parked_bytes_.load(std::memory_order_relaxed), bytes))
    refusal = overload(bytes);
  if (!refusal) parked_bytes_.fetch_add(static_cast<std::int64_t>(bytes), std::memory_order_relaxed);
  return refusal;
}

std::optional<Failure> Link::overload(std::uint64_t bytes) {
  if (bytes <= ReplyWindow::kCoveredByCredit) return std::nullopt;
  return Failure{.kind = Failure::Kind::overloaded,
                 .text =
                     "too many replies already wait for this caller. Make fewer such calls at once, or raise "
                     "the peer's backlog_bytes",
                 .ran = true};
}

void Link::free_credit(std::uint64_t credit, const Answer* finished_one_way) noexcept {
  locked([&] {
    credit_.free(credit);
    if (finished_one_way != nullptr) {
      ++one_ways_finished_;
      count_one_way_end(*finished_one_way);
    }
    if (connection_ && credit_.is_due()) return_credit();
  });
}

void Link::leave_unanswered(std::uint64_t id) noexcept {
  locked([&] { unanswered_.take(id); });
}

// Requests are scheduled under the lock, which keeps their order when several threads take turns at polling.
void Link::on_request(const serde::Preamble& preamble, Frame& frame) {
  break_streak();
  arrivals_.record(preamble.id);
  Function* function = engine_->registry().find(preamble.function);
  detail::Ref<MessageReferences> refs;
  if (preamble.extension_bytes != 0) refs = unload(serde::Kind::request_references_held, preamble, frame);
  const std::size_t buffers = frame.buffer_count();
  auto request =
      std::make_unique<Request>(shared_from_this(), function, preamble, std::move(frame), std::move(refs));
  count_request(request->answer(), function, preamble, buffers);
  if (!request->answer().is_one_way()) unanswered_.insert(request->answer());
  // A small request may overtake a large one on the way, but not among those that run one at a time.
  const bool keeps_order =
      (function != nullptr && function->options.serial) || engine_->scheduler().runs_one_at_a_time();
  if (keeps_order && arrivals_.has_gap_before(preamble.id)) {
    parked_.emplace(preamble.id, std::move(request));
  } else {
    Request::schedule(std::move(request));
  }
  release_parked();
}

void Link::on_withdrawal(const serde::Preamble& preamble) {
  arrivals_.record(preamble.id);
  release_parked();
  credit_.free(preamble.function);
  if (credit_.is_due()) return_credit();
}

void Link::release_parked() {
  while (!parked_.empty() && !arrivals_.has_gap_before(parked_.begin()->first)) {
    Request::schedule(std::move(parked_.extract(parked_.begin()).mapped()));
  }
}

// A serial function's turn stays with the request, which keeps its order.
bool Link::pause(Request& request) noexcept {
  bool is_paused = false;
  locked([&] {
    if (closed() || request.answer().is_one_way() || !replies_.is_paused(request.answer().function_id()))
      return;
    request.answer().release_value();
    paused_.push(std::make_unique<Request>(std::move(request)));
    is_paused = true;
  });
  return is_paused;
}

void Link::resume_paused() noexcept {
  has_paused_.store(false, std::memory_order_relaxed);
  while (!paused_.empty()) engine_->scheduler().post(paused_.pop());
}

void Link::return_credit() {
  one_ways_reported_ = one_ways_finished_;
  notify(serde::Kind::credit, one_ways_finished_);
  credit_.mark_told();
}

}  // namespace tensorcall::rpc
