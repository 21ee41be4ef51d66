#include "tests/simulation/ledger.h"

#include <algorithm>
#include <cstring>

#include <fmt/core.h>

namespace tensorcall::simulation {
namespace {

// The library may read a coarse clock, and its threads may stall.
constexpr Duration kEarliness = 5ms;
constexpr Duration kLateness = 50ms;

template <class Kind>
bool is_a(const std::exception& error) {
  return dynamic_cast<const Kind*>(&error) != nullptr;
}

bool is_dead(int process) { return kernel::frozen_until(process) == kNever; }
bool has_result(const Call& call) { return call.style <= Style::async || call.style == Style::stream; }

std::string describe(const Call& call) {
  std::string text =
      fmt::format("#{} ({} of {} from {} to {}, {}/{} bytes", call.id,
                  kStyleNames[static_cast<int>(call.style)], kFunctionNames[static_cast<int>(call.function)],
                  call.caller, call.target, call.request_bytes, call.reply_bytes);
  if (call.subject != nullptr) text += fmt::format(", on the value of #{}", call.subject->id);
  if (call.parent != nullptr) text += fmt::format(", within #{}", call.parent->id);
  if (call.may_time_out_at != kNever)
    text += fmt::format(", {} us", (call.may_time_out_at - call.start) / 1us);
  if (call.options.retry) text += call.options.retry->idempotent ? ", idempotent" : ", retried";
  return text + ")";
}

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

void Ledger::fail(const std::string& kind, const Call& call, const std::string& what) {
  kernel::fail(fmt::format("{}: {} {}", kind, describe(call), what));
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
  kernel::trace("makes " + describe(call));
  return calls_.emplace_back(std::move(call));
}

void Ledger::on_handler_start(Call& call, int rank) {
  kernel::trace(fmt::format("runs #{}", call.id));
  const std::optional<Retry>& retry = call.options.retry;
  if (rank != call.target) fail("wrong rank", call, fmt::format("runs on rank {}", rank));
  if (++call.runs > (retry && retry->idempotent ? retry->attempts : 1)) fail("ran twice", call, "runs again");
  if (!call.may_run) fail("may_have_run", call, "runs after its error said that it never would");
  ++running_handlers_[kernel::current_process()];
  if (!is_serial(call.function)) return;
  SerialFunction& function = serial_functions_[{kernel::current_process(), call.function}];
  if (function.running != nullptr) fail("not serial", call, "runs beside " + describe(*function.running));
  check_order(call);
  function.running = &call;
  function.ran.push_back(&call);
}

// A later attempt, a new connection and a wait for a value each put a call further back.
void Ledger::check_order(const Call& call) const {
  if (call.options.retry || history_.were_separated(only(call.caller), only(call.target), call.start)) return;
  for (const auto& [key, function] : serial_functions_) {
    if (key.first != kernel::current_process()) continue;
    for (const Call* other : function.ran) {
      if (other->process == call.process && other->id >= call.accepted_before &&
          (call.subject == nullptr ? call.function == other->function : call.subject == other->subject))
        fail("out of order", call, "runs after " + describe(*other));
    }
  }
}

void Ledger::on_handler_end(const Call& call) {
  kernel::trace(fmt::format("returns from #{}", call.id));
  --running_handlers_[kernel::current_process()];
  if (is_serial(call.function))
    serial_functions_[{kernel::current_process(), call.function}].running = nullptr;
}

void Ledger::end(Call& call, const Wait& wait, const std::string& how) {
  kernel::trace(fmt::format("#{} ends with {}", call.id, how));
  if (std::exchange(call.has_ended, true)) fail("ended twice", call, "ends again with " + how);
  if (const Duration idle = history_.idle_time() - wait.idle_time; idle > kLongestIdleWait)
    fail("stall", call,
         fmt::format("waited for {} ms in which nothing went on, and ends with {}", idle / 1ms, how));
  const Time due = std::max({call.deadline, wait.since, kernel::frozen_until(call.process)});
  if (wait.blocks && kernel::now() - kLateness > due)
    fail("late", call,
         fmt::format("ends {} ms after its deadline with {}", (kernel::now() - due) / 1ms, how));
}

void Ledger::on_result(Call& call, const Wait& wait, const Tensor& result) {
  end(call, wait, "its result");
  const Call& source = call.function == Function::fetch ? *call.subject : call;
  if (call.is_cancelled) fail("wrong result", call, "succeeds after it was cancelled");
  if (source.throws || (source.runs == 0 && source.style != Style::keep))
    fail("wrong result", call, "succeeds, though its handler has not");
  if (!is_payload(result, source.id, source.reply_bytes)) fail("wrong result", call, "has other bytes");
}

void Ledger::on_error(Call& call, const Wait& wait, const std::exception& error) {
  end(call, wait, error.what());
  if (call.is_cancelled != is_a<CancelledError>(error))
    fail("cancel", call,
         fmt::format("had {} from cancel, and ends with {}", call.is_cancelled, error.what()));
  if (!call.is_cancelled && !explains(call, error))
    fail(is_a<TimeoutError>(error) ? "needless timeout" : "unexplained error", call, error.what());
  call.may_run = dynamic_cast<const Error&>(error).may_have_run();
  if (!call.may_run && call.runs != 0)
    fail("may_have_run", call, fmt::format("has run, but its error denies it: {}", error.what()));
}

bool Ledger::explains(const Call& call, const std::exception& error) const {
  // The use of a reference fails as the call that was to make its value did.
  if (call.subject != nullptr && call.subject->style == Style::remote && explains(*call.subject, error))
    return true;
  if (const auto* remote = dynamic_cast<const RemoteError*>(&error))
    return call.throws && call.runs != 0 && remote->text() == std::to_string(call.id);
  if (is_a<TimeoutError>(error)) return kernel::now() + kEarliness >= call.may_time_out_at;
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
         (maker != nullptr && (maker->throws || maker->runs == 0 || maker->may_time_out_at != kNever));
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
