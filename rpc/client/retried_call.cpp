#include "rpc/client/retried_call.h"

#include <algorithm>
#include <random>

#include <fmt/core.h>

namespace tensorcall::rpc {
namespace {

using detail::Ref;

// What a peer was handed is the peer's, and may have been changed.
bool hands_memory_over(const Frame& frame) noexcept {
  return std::any_of(frame.parts.begin(), frame.parts.end(), [](const Frame::Part& part) {
    return core::is_on_device(part) || (part.buffer.storage() != nullptr && part.buffer.storage()->offered());
  });
}

Retry suited_to(const Frame& frame, Retry retry) noexcept {
  retry.idempotent = retry.idempotent && !hands_memory_over(frame);
  return retry;
}

std::uint64_t random_number() {
  thread_local std::minstd_rand generator(std::random_device{}());
  return std::uniform_int_distribution<std::uint64_t>()(generator);
}

}  // namespace

Ref<RetriedCall> RetriedCall::start(Call& encoded, const Retry& retry, Engine::FindLink find_link) {
  auto call = detail::make_ref<RetriedCall>(encoded, retry, std::move(find_link));
  call->attempt();
  return call;
}

RetriedCall::RetriedCall(Call& encoded, const Retry& retry, Engine::FindLink find_link)
    : Call(encoded.link, encoded.function),
      retry_(suited_to(encoded.frame, retry)),
      find_link_(std::move(find_link)),
      retained_bytes_(encoded.is_blocking ? 0 : static_cast<std::int64_t>(encoded.frame.size())),
      request_{encoded.preamble, std::move(encoded.frame)},
      backoff_(retry.backoff, retry.max_backoff),
      unfinished_(link->engine().scheduler().shared_from_this()) {
  refs = std::move(encoded.refs);
  // No attempt gets it: a reply that breaks off could spoil arguments that the next attempt still needs.
  destination = std::move(encoded.destination);
  timeout = encoded.timeout;
  deadline = core::after(timeout);
  nested = encoded.nested;
  subject = encoded.subject;
  is_for_method = encoded.is_for_method;
  result = encoded.result;
  is_blocking = encoded.is_blocking;
  marks.handler.set(encoded.marks.handler.get());
  link->outgoing().count_retained(retained_bytes_);
}

// Its own end comes from a task, which no link knows of.
bool RetriedCall::wait(Duration timeout) {
  const core::Time until = core::after(timeout);
  const CallerMarks::Blocked blocked(marks);
  Lock lock(mutex_);
  const Ref<Call> current = attempt_;
  lock.unlock();
  if (current) current->wait(timeout);
  return sleep(core::time_until(until));
}

void RetriedCall::abandon() noexcept {
  if (lineage().forked()) return;
  if (destination) destination->abandon(is_blocking);
  const Lock lock(mutex_);
  for (auto& [buffer, continues] : request_.frame.parts) {
    if (buffer.is_view() || rpc::may_change(buffer)) buffer = Buffer::copy_of(buffer.bytes());
  }
  if (attempt_) attempt_->abandon();
}

bool RetriedCall::cancel() noexcept {
  Lock lock(mutex_);
  if (!unfinished_) return false;
  if (attempt_ && !attempt_->cancel() && !attempt_->find_error()) return false;
  if (attempt_) may_retry(attempt_->find_error());
  const std::string text = fmt::format("the {} was cancelled, and {}", describe(),
                                       may_have_run_ ? "may have run" : "was not sent");
  end(lock, std::make_exception_ptr(CancelledError(text, may_have_run_)));
  return true;
}

void RetriedCall::attempt() {
  Lock lock(mutex_);
  if (!unfinished_) return;
  const bool is_first = attempts_++ == 0;
  const Duration left = core::time_until(deadline);
  if (!is_first && (link->engine().closing() || left <= Duration::zero())) return end(lock, error_);
  const auto next = attempt_ = detail::make_ref<Call>(is_first ? link : find_link_(), function);
  next->preamble = request_.preamble;
  next->frame = request_.frame;
  next->refs = refs;
  next->whole = this;
  next->timeout = is_first ? timeout : left;
  next->nested = nested;
  next->subject = subject;
  next->is_for_method = is_for_method;
  next->result = result;
  // Uses of its reference may be waiting for a later attempt, so that passes every call that waits. None of
  // those is older, as long as the first attempt kept its place until it was sent or its link was lost.
  next->is_always_accepted = result != 0 && retry_.attempts > 1;
  if (result != 0 && !is_first) next->preamble.flags |= serde::Preamble::kRetriedMaker;
  next->is_blocking = is_blocking;
  next->link->outgoing().call_async(*next);
  lock.unlock();
  next->on_end(detail::make_task([self = Ref<RetriedCall>::to(*this)] { self->on_attempt_end(); }));
}

void RetriedCall::on_attempt_end() {
  Lock lock(mutex_);
  if (!unfinished_) return;
  const Ref<Call> last = std::exchange(attempt_, {});
  std::exception_ptr error = last->find_error();
  if (!error) {
    preamble = last->preamble;
    frame = std::move(last->frame);
    refs = std::move(last->refs);
    return end(lock, nullptr);
  }
  const core::Time next = core::after(backoff_.next_jittered(random_number()));
  const bool may_pass = may_retry(std::exchange(error, nullptr));
  if (!may_pass || attempts_ >= retry_.attempts || next >= deadline) return end(lock, error_);
  lock.unlock();
  link->engine().run_at(next, detail::make_task([self = Ref<RetriedCall>::to(*this)] { self->attempt(); }));
}

// Also notes the error.
bool RetriedCall::may_retry(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const Error& failure) {
    if (failure.may_have_run() || !may_have_run_) error_ = error;
    may_have_run_ = may_have_run_ || failure.may_have_run();
    const bool may_pass = dynamic_cast<const PeerLostError*>(&failure) != nullptr ||
                          dynamic_cast<const OverloadedError*>(&failure) != nullptr;
    return may_pass && (retry_.idempotent || !failure.may_have_run());
  }
}

// A continuation is queued before the agent can look idle.
void RetriedCall::end(Lock& lock, std::exception_ptr error) noexcept {
  const Scheduler::Unfinished until_finished(link->engine().scheduler().shared_from_this());
  unfinished_.reset();
  link->outgoing().count_retained(-retained_bytes_);
  error_ = nullptr;
  if (error) refs = {};
  {
    const auto dropped = std::pair(std::move(request_.frame), std::move(attempt_));
    lock.unlock();
  }
  fail(std::move(error));
}

}  // namespace tensorcall::rpc
