#include "tests/simulation/ledger.h"

#include <algorithm>
#include <cstring>

#include <fmt/core.h>

#include "tests/simulation/needless_waits.h"

namespace tensorcall::simulation {
namespace {

// The library's threads may stall.
constexpr Duration kLateness = 50ms;

template <class Kind>
bool is_a(const std::exception& error) {
  return dynamic_cast<const Kind*>(&error) != nullptr;
}

bool is_dead(int process) { return kernel::frozen_until(process) == kNever; }

void mark_now(Call& call) { call.activity.push_back({kernel::now(), kernel::now()}); }

}  // namespace

Tensor payload(int id, int bytes) {
  Tensor tensor = Tensor::empty({bytes}, DType::uint8);
  std::memset(tensor.data(), id % 251, bytes);
  std::memcpy(tensor.data(), &id, sizeof id);
  return tensor;
}

bool is_payload(const Tensor& tensor, int id, int bytes) {
  return std::cmp_equal(tensor.nbytes(), bytes) &&
         std::memcmp(tensor.data(), payload(id, bytes).data(), bytes) == 0;
}

Call& Ledger::add(Call call) {
  call.id = count();
  call.process = kernel::current_process();
  call.start = kernel::now();
  const Duration timeout = call.options.timeout.value_or(kCallTimeout);
  if (timeout != kNoTimeout) call.deadline = call.start + timeout;
  if (timeout < kCallTimeout) call.may_time_out_at = call.deadline;
  if (call.style == Style::blocking && call.parent != nullptr && timeout != kNoTimeout)
    call.may_time_out_at = std::min(call.may_time_out_at, call.parent->may_time_out_at);
  Call& added = calls_.emplace_back(std::move(call));
  if (added.style == Style::blocking && added.parent != nullptr) added.chain = added.parent->chain;
  if (added.chain == nullptr && is_method(added.function)) added.chain = &added;
  mark_now(added);
  turns_.on_call(added);
  kernel::trace("makes " + describe(added));
  return added;
}

void Ledger::on_handler_start(const std::vector<Call*>& calls, int rank) {
  const auto thrower = std::ranges::find_if(calls, &Call::throws);
  for (Call* const each : calls) {
    Call& call = *each;
    kernel::trace(fmt::format("runs #{}", call.id));
    const std::optional<Retry>& retry = call.options.retry;
    if (rank != call.target) fail("wrong rank", call, fmt::format("runs on rank {}", rank));
    if (++call.runs > (retry && retry->idempotent ? retry->attempts : 1))
      fail("ran twice", call, "runs again");
    if (!call.may_run) fail("may_have_run", call, "runs after its error said that it never would");
    if (thrower != calls.end()) call.errors.push_back((*thrower)->id);
    ++call.running;
    mark_now(call);
  }
  ++running_handlers_[kernel::current_process()];
  if (calls[0]->is_batched) check_batch(calls);
  turns_.on_handler_start(calls);
}

void Ledger::check_batch(const std::vector<Call*>& rows) const {
  const Call& first = *rows[0];
  const Batch& limits = scenario_.batch;
  if (std::ssize(rows) > limits.max_size)
    fail("large batch", first, fmt::format("runs in a batch of {}", rows.size()));
  // A batch that takes a turn runs as soon as a later one is due, and any batch may have lost rows.
  const auto may_have_been_dropped = [&](const Call& call) {
    return call.is_batched && call.function == first.function && call.target == first.target &&
           (call.runs == 0 || (call.options.retry && history_.has_had_faults()));
  };
  const Duration waited = kernel::now() - std::ranges::min(rows, {}, &Call::start)->start;
  if (first.function == Function::plain && std::ssize(rows) < limits.max_size && waited < limits.max_wait &&
      std::ranges::none_of(calls_, may_have_been_dropped))
    fail("early batch", first, fmt::format("runs after {} us in a batch that has room", waited / 1us));
}

void Ledger::on_handler_end(const std::vector<Call*>& calls) {
  for (Call* const call : calls) {
    kernel::trace(fmt::format("returns from #{}", call->id));
    --call->running;
    mark_now(*call);
  }
  --running_handlers_[kernel::current_process()];
  turns_.on_handler_end(*calls[0]);
}

void Ledger::work_for(const std::vector<Call*>& calls, Duration duration) {
  const Span work{kernel::now(), kernel::now() + duration};
  for (Call* const call : calls) call->activity.push_back(work);
  history_.on_work(work.end);
  kernel::sleep_until(work.end);
}

void Ledger::check_wait(const Call& call, Time end, const std::string& kind) const {
  if (const std::optional<Span> wait = find_needless_wait(scenario_, history_, calls_, call, end))
    fail(kind, call,
         fmt::format("waited for {} us from {} us on, in which nothing went on that it depends on",
                     (wait->end - wait->begin) / 1us, wait->begin / 1us));
}

void Ledger::end(Call& call, const Wait& wait, const std::string& how) {
  kernel::trace(fmt::format("#{} ends with {}", call.id, how));
  if (std::exchange(call.has_ended, true)) fail("ended twice", call, "ends again with " + how);
  mark_now(call);
  turns_.on_end(call);
  if (const Duration idle = history_.idle_time() - wait.idle_time; idle > kLongestIdleWait)
    fail("stall", call,
         fmt::format("waited for {} ms in which nothing went on, and ends with {}", idle / 1ms, how));
  const Time due = std::max({call.deadline, wait.since, kernel::frozen_until(call.process)});
  if (wait.blocks && kernel::now() - kLateness > due &&
      std::ranges::none_of(calls_, [&](const Call& other) { return borrows_turn_during(other, call); }))
    fail("late", call,
         fmt::format("ends {} ms after its deadline with {}", (kernel::now() - due) / 1ms, how));
}

void Ledger::on_result(Call& call, const Wait& wait, const Tensor& result) {
  end(call, wait, "its result");
  const Call& source = call.function == Function::fetch ? *call.subject : call;
  if (call.is_cancelled) fail("wrong result", call, "succeeds after it was cancelled");
  if (source.runs == std::ssize(source.errors) && source.style != Style::keep)
    fail("wrong result", call, "succeeds, though its handler has not");
  if (!is_payload(result, source.id, source.reply_bytes)) fail("wrong result", call, "has other bytes");
  if (call.style == Style::blocking) check_wait(call, kernel::now(), "needless wait");
}

void Ledger::on_error(Call& call, const Wait& wait, const std::exception& error) {
  end(call, wait, error.what());
  if (call.is_cancelled != is_a<CancelledError>(error))
    fail("cancel", call,
         fmt::format("had {} from cancel, and ends with {}", call.is_cancelled, error.what()));
  if (!call.is_cancelled && !explains(call, error))
    fail(is_a<TimeoutError>(error) ? "needless timeout" : "unexplained error", call, error.what());
  if (is_a<TimeoutError>(error)) {
    const bool is_of_maker =
        std::string_view(error.what()).find("the reference has no value") != std::string_view::npos;
    const Call& expired = is_of_maker ? *call.subject : call;
    check_wait(expired, std::min(kernel::now(), expired.may_time_out_at), "needless timeout");
  }
  call.may_run = dynamic_cast<const Error&>(error).may_have_run();
  if (!call.may_run && call.runs != 0)
    fail("may_have_run", call, fmt::format("has run, but its error denies it: {}", error.what()));
}

bool Ledger::explains(const Call& call, const std::exception& error) const {
  // The use of a reference fails as the call that was to make its value did.
  if (call.subject != nullptr && call.subject->style == Style::remote && explains(*call.subject, error))
    return true;
  if (const auto* remote = dynamic_cast<const RemoteError*>(&error))
    return std::ranges::any_of(call.errors, [&](int id) { return remote->text() == std::to_string(id); });
  if (is_a<TimeoutError>(error)) return kernel::now() >= call.may_time_out_at;
  if (is_a<PeerLostError>(error)) return may_be_lost(call);
  if (const auto* overloaded = dynamic_cast<const OverloadedError*>(&error))
    return scenario_.has(Feature::small_backlog) &&
           (call.style != Style::blocking || overloaded->may_have_run());
  // This agent has left, or has not yet heard of the owner of a reference.
  return is_a<UsageError>(error) &&
         (history_.were_separated(only(call.caller), only(call.caller), call.start) ||
          (scenario_.has(Feature::elastic) && call.subject != nullptr));
}

bool Ledger::may_be_lost(const Call& call) const {
  if (history_.were_separated(only(call.caller), only(call.target), call.start)) return true;
  // Whoever has passed the reference on may have been evicted, and its value freed.
  return call.subject != nullptr && history_.were_separated(kAllRanks, kAllRanks, call.subject->start);
}

bool Ledger::may_fail_unseen(const Call& call) const {
  const Call* const maker = call.subject;
  return call.may_time_out_at != kNever || may_be_lost(call) ||
         (maker != nullptr &&
          (!maker->errors.empty() || maker->runs == 0 || maker->may_time_out_at != kNever));
}

// A sender's calls on one value start in order, so one of serial1 behind one of serial0 waits for serial0's
// turn too. The handler that has that turn may be waiting for serial1, and no order of calls could end that.
bool Ledger::could_invert_turns(const Call& maker, Function function) const {
  return std::ranges::any_of(calls_, [&](const Call& other) {
    if (other.subject != &maker || other.process != kernel::current_process() || other.has_ended ||
        !is_serial(other.function) || other.function == function)
      return false;
    const bool may_be_sent_later = other.options.retry || other.accepted_before == INT32_MAX;
    return may_be_sent_later || (other.function == Function::serial0 && other.runs == 0);
  });
}

bool Ledger::is_busy() const {
  return std::ranges::any_of(calls_,
                             [](const Call& call) {
                               return has_result(call) && !call.has_ended && !is_dead(call.process);
                             }) ||
         std::ranges::any_of(running_handlers_,
                             [](const auto& each) { return each.second != 0 && !is_dead(each.first); });
}

void Ledger::check_nothing_is_left() const {
  for (const Call& call : calls_) {
    if (call.has_ended || is_dead(call.process)) continue;
    if (has_result(call)) fail("never ended", call, "is still under way after shutdown");
    if (call.style == Style::send && call.runs == 0 && !may_fail_unseen(call))
      fail("lost send", call, "has not run by the end of shutdown");
  }
}

}  // namespace tensorcall::simulation
