#include "rpc/server/incoming_calls.h"

#include <algorithm>
#include <cassert>

#include "rpc/engine.h"
#include "rpc/link/link.h"

namespace tensorcall::rpc {
namespace {

void put_in_list(Answer& call, Answer*& first) noexcept {
  call.next = std::exchange(first, &call);
  call.listed_at = &first;
  if (call.next != nullptr) call.next->listed_at = &call.next;
}

void take_from_list(Answer& call) noexcept {
  if (call.listed_at == nullptr) return;
  assert(call.is_one_way() && *call.listed_at == &call);
  if (call.next != nullptr) call.next->listed_at = call.listed_at;
  *std::exchange(call.listed_at, nullptr) = call.next;
}

}  // namespace

IncomingCalls::IncomingCalls(Link& link, std::uint64_t credit_bytes)
    : link_(link),
      ordered_(link),
      overdrafts_(link.engine().scheduler().runs_one_at_a_time()),
      replies_(credit_bytes) {}

[[gnu::hot]] void IncomingCalls::answer(Answer& call, serde::Preamble& preamble, Frame& frame,
                                        std::uint64_t credit, const MessageReferences* refs) noexcept {
  detail::Ref<detail::Pending> written;
  std::uint64_t ticket = 0;
  bool is_far_ahead = false;
  const bool borrows = !frame.parts.empty() &&
                       std::any_of(frame.parts.begin(), frame.parts.end(), [](const Frame::Part& part) {
                         return part.buffer.is_view() || may_change(part.buffer) || core::is_on_device(part);
                       });
  link_.locked([&] {
    const Answer* awaited = unanswered_.take(preamble.id);
    assert(call.is_answered() && awaited == (call.is_one_way() ? nullptr : &call));
    const std::size_t buffers = frame.buffer_count();
    if (call.items) preamble.function = call.items->finish();
    if (!link_.connection()) return LinkStats::on_answer(call, preamble, buffers);
    if (awaited != nullptr) {
      replies_.on_sent(awaited->function_id(), preamble.body_bytes);
      note_pauses();
      is_far_ahead = preamble.body_bytes > ReplyWindow::kCoveredByCredit && replies_.has_paused();
    }
    if (refs != nullptr) link_.references().hold(serde::Kind::reply_references_held, preamble.id, *refs);
    take_back(call, credit);
    frame.ticket = ticket = next_ticket();
    // The worker that drains the queue flushes when it next polls, or steps aside.
    const bool more =
        !unanswered_.empty() && link_.ownership().has_worker() && link_.engine().scheduler().has_runnable();
    const bool is_on_device = borrows && core::has_device_parts(frame);
    const bool is_written = link_.transmit(preamble, frame, more);
    LinkStats::on_answer(call, preamble, buffers);
    tell_what_is_due();
    if (!is_written) written = hold(ticket, is_on_device);
  });
  if (written || is_far_ahead) wait_for_peer(written.get(), borrows ? ticket : 0, is_far_ahead);
}

// Replies need no credit, so only the cap on handlers bounds the threads and results that wait here. Writing
// needs no other handler, so holding the place cannot deadlock.
void IncomingCalls::wait_for_peer(detail::Pending* written, std::uint64_t borrowed,
                                  bool is_far_ahead) noexcept {
  const Scheduler::Waiting waiting(Scheduler::Waiting::Place::kept);
  if (written != nullptr && !is_write_stalled_) {
    link_.wait_while_writing(*written);
    link_.locked([&] { is_write_stalled_ = !written->ready(); });
  }
  if (written != nullptr && !written->ready() && borrowed != 0) link_.detach(borrowed);
  if (is_far_ahead) wait_for_reader();
}

detail::Ref<detail::Pending> IncomingCalls::hold(std::uint64_t ticket, bool is_on_device) {
  return (held_[ticket] = {detail::make_ref<detail::Pending>(), is_on_device}).written;
}

// Pausing a function holds up no handler that has started, and over shared memory a reply is written long
// before it is read. So past the bound, whoever replies waits for the peer, for as long as that reads.
void IncomingCalls::wait_for_reader() noexcept {
  for (detail::Ref<detail::Pending> receipt;; link_.wait_while_writing(*receipt)) {
    link_.locked([&] {
      const bool was_in_vain = receipt && !receipt->ready();
      receipt = {};
      if (link_.closed() || link_.engine().fits_credit_and_backlog(replies_.unread(), 0)) return;
      if (!was_in_vain) {
        receipt = receipt_ ? receipt_ : receipt_ = detail::make_ref<detail::Pending>();
      } else if (std::ranges::none_of(held_, [](const auto& held) { return held.second.is_on_device; })) {
        // One that is on a GPU may be waiting for its stream, and not for the peer.
        has_stalled_reader_.store(true, std::memory_order_relaxed);
      }
    });
    if (!receipt) return;
  }
}

void IncomingCalls::on_receipt(std::uint64_t total) {
  has_stalled_reader_.store(false, std::memory_order_relaxed);
  if (receipt_) std::exchange(receipt_, {})->finish();
  if (replies_.on_receipt(total)) resume_paused();
}

std::optional<Failure> IncomingCalls::park(std::uint64_t bytes) {
  std::optional<Failure> refusal;
  if (!link_.engine().fits_credit_and_backlog(parked_bytes_.load(std::memory_order_relaxed), bytes))
    refusal = overload(bytes);
  if (!refusal) parked_bytes_.fetch_add(static_cast<std::int64_t>(bytes), std::memory_order_relaxed);
  return refusal;
}

std::optional<Failure> IncomingCalls::overload(std::uint64_t bytes) {
  if (bytes <= ReplyWindow::kCoveredByCredit) return std::nullopt;
  return Failure{.kind = Failure::Kind::overloaded,
                 .text =
                     "too many replies already wait for this caller. Make fewer such calls at once, or raise "
                     "the peer's backlog_bytes",
                 .ran = true};
}

void IncomingCalls::answer_in_background(std::unique_ptr<Task> task) noexcept {
  Scheduler& scheduler = link_.engine().scheduler();
  background_.post(detail::make_task(
                       [this, link = link_.shared_from_this(), task = std::move(task), &scheduler]() mutable {
                         std::exchange(task, nullptr)->run();
                         background_.next(scheduler);
                       }),
                   scheduler);
}

void IncomingCalls::free_credit(Answer& call, std::uint64_t credit) noexcept {
  link_.locked([&] {
    take_back(call, credit);
    if (link_.connection()) tell_what_is_due();
  });
}

void IncomingCalls::end_one_way(Answer& call, std::uint64_t credit, bool stays_listed) noexcept {
  link_.locked([&] {
    if (!stays_listed) take_from_list(call);
    take_back(call, credit);
    ++one_ways_finished_;
    LinkStats::on_one_way_end(call);
    if (link_.connection()) tell_what_is_due();
  });
}

void IncomingCalls::unlist(Answer& one_way) noexcept {
  link_.locked([&] { take_from_list(one_way); });
}

std::vector<Answer*> IncomingCalls::list() const {
  std::vector<Answer*> calls = unanswered_.list();
  for (Answer* call = first_one_way_; call != nullptr; call = call->next) calls.push_back(call);
  return calls;
}

void IncomingCalls::take_back(Answer& call, std::uint64_t credit) noexcept {
  credit_.free(credit);
  if (credit != 0) overdrafts_.on_freed(call.function(), call.queue, call.credit_state);
}

void IncomingCalls::set_aside(Answer& call) noexcept {
  link_.locked([&] {
    overdrafts_.set_aside(call.credit_state);
    if (link_.connection()) tell_what_is_due();
  });
}

// Another thread may end the request, and with it the link, before this one has let go of the lock.
void IncomingCalls::await_subject(std::unique_ptr<Request> request) noexcept {
  const std::shared_ptr<Link> link = link_.shared_from_this();
  set_aside(request->answer());
  link->locked([&] { ordered_.schedule_with_subject(std::move(request)); });
}

void IncomingCalls::tell_what_is_due() {
  if (credit_.is_due()) return_credit();
  if (overdrafts_.are_wanted()) grant_overdrafts();
}

void IncomingCalls::grant_overdrafts() {
  overdrafts_.grant_due(ordered_.arrivals(), [&](std::uint64_t function, std::uint64_t last_id) {
    link_.notify(serde::Kind::overdraft, last_id, function);
  });
}

std::size_t IncomingCalls::awaited_calls() noexcept {
  std::size_t count = 0;
  link_.locked(
      [&] { count = unanswered_.size() - std::ranges::count_if(unanswered_.list(), &Answer::cancelled); });
  return count;
}

void IncomingCalls::leave_unanswered(std::uint64_t id) noexcept {
  link_.locked([&] { unanswered_.take(id); });
}

[[gnu::hot]] void IncomingCalls::on_request(const serde::Preamble& preamble, Frame& frame) {
  if ((preamble.flags & serde::Preamble::kRelayed) != 0) return relayed_.on_request(preamble, frame);
  const bool is_cancelled = ordered_.on_arrival(preamble.id);
  Function* function = link_.engine().registry().find(preamble.function);
  detail::Ref<MessageReferences> refs;
  if (preamble.extension_bytes != 0)
    refs = link_.references().receive(serde::Kind::request_references_held, preamble, frame);
  const std::size_t buffers = frame.buffer_count();
  auto request = std::make_unique<Request>(link_.shared_from_this(), function, preamble, std::move(frame),
                                           std::move(refs));
  link_.stats().on_request(request->answer(), function, preamble, buffers);
  request->answer().is_one_way() ? put_in_list(request->answer(), first_one_way_)
                                 : unanswered_.insert(request->answer());
  if (is_cancelled) request->answer().cancel();
  overdrafts_.on_charged(function, request->answer().queue);
  if (request->is_ordered() && !request->is_internal()) overdrafts_.set_aside(request->answer().credit_state);
  ordered_.admit(std::move(request));
  tell_what_is_due();
}

void IncomingCalls::on_withdrawal(std::uint64_t id, std::uint64_t credit) {
  ordered_.on_withdrawal(id);
  credit_.free(credit);
  tell_what_is_due();
}

void IncomingCalls::on_cancellation(std::uint64_t id) {
  if (Answer* answer = unanswered_.find(id)) {
    answer->cancel();
    ordered_.stop_waiting(*answer);
  }
  ordered_.on_cancellation(id);
  relayed_.drop(id);
}

void IncomingCalls::on_demand(std::uint64_t id, std::uint64_t taken) {
  if (Answer* answer = unanswered_.find(id); answer != nullptr && answer->items)
    answer->items->on_demand(taken);
}

void IncomingCalls::on_credit_wanted(std::uint64_t total) {
  credit_.on_asked(total);
  tell_what_is_due();
}

void IncomingCalls::on_overdraft_wanted(std::uint64_t queue, std::uint64_t last_id) {
  overdrafts_.on_wanted(link_.engine().registry().find(queue), queue, last_id);
  tell_what_is_due();
}

// A function that is not served yet may turn out to be serial.
void IncomingCalls::on_order_wanted(std::uint64_t id) {
  const Function* function = link_.engine().registry().find(id);
  CallOrder order = function != nullptr ? function->order() : CallOrder{id, true};
  if (order.turn == 0 && link_.engine().scheduler().runs_one_at_a_time()) order.turn = id;
  link_.notify(serde::Kind::order, order.to_wire(), id);
}

void IncomingCalls::on_written(std::uint64_t ticket) {
  is_write_stalled_ = false;
  if (const auto answer = held_.extract(ticket)) answer.mapped().written->finish();
}

void IncomingCalls::on_close() {
  for (const auto& [ticket, answer] : std::exchange(held_, {})) answer.written->finish();
  if (receipt_) std::exchange(receipt_, {})->finish();
  for (Answer* answer : unanswered_.list()) {
    if (answer->items) answer->items->on_close();
  }
  relayed_.on_close();
  ordered_.on_close(link_.after_unlock().tasks);
  resume_paused();
}

void IncomingCalls::maintain() {
  if (credit_.has_news() || one_ways_reported_ != one_ways_finished_) return_credit();
  unanswered_.trim();
  if (open_streams == 0 || !link_.engine().is_draining()) return;
  for (Answer* answer : unanswered_.list()) {
    if (answer->items && answer->items->is_forgotten()) answer->cancel();
  }
}

void IncomingCalls::add_to(StatsByFunction& by_function) const {
  const core::Time now = core::Clock::now();
  for (const Answer* answer : unanswered_.list())
    by_function.add_open_call(answer->timing, &FunctionCounters::served, now);
}

// One that is paused stays first in its lines.
bool IncomingCalls::start_or_pause(Request& request) noexcept {
  bool is_paused = false;
  link_.locked([&] {
    is_paused = !link_.closed() && !request.answer().is_one_way() &&
                replies_.is_paused(request.answer().function_id());
    if (is_paused) {
      request.give_up_turns();
      paused_.push(std::make_unique<Request>(std::move(request)));
    } else if (request.answer().position != nullptr && !request.is_batched()) {
      ordered_.on_start(request);
    }
  });
  return !is_paused;
}

void IncomingCalls::leave_lines(Request& request) noexcept {
  if (request.answer().position != nullptr) link_.locked([&] { ordered_.on_start(request); });
}

void IncomingCalls::note_pauses() noexcept {
  has_paused_.store(replies_.has_paused(), std::memory_order_relaxed);
}

void IncomingCalls::resume_paused() noexcept {
  note_pauses();
  while (!paused_.empty()) link_.engine().scheduler().post(paused_.pop());
}

void IncomingCalls::return_credit() {
  one_ways_reported_ = one_ways_finished_;
  link_.notify(serde::Kind::credit, one_ways_finished_);
  credit_.mark_told();
}

}  // namespace tensorcall::rpc
