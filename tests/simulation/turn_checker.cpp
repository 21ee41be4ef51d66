#include "tests/simulation/turn_checker.h"

#include <algorithm>

namespace tensorcall::simulation {
namespace {

bool is_blocking_call_of_method(const Call& call) {
  return call.style == Style::blocking && call.parent != nullptr && is_method(call.parent->function);
}

}  // namespace

// A method that has come this far is the innermost, as `enter` and `on_end` have checked.
void TurnChecker::on_call(const Call& call) {
  if (is_blocking_call_of_method(call)) holders_of_object(*call.parent).back().lends = true;
}

void TurnChecker::on_end(const Call& call) {
  if (!is_blocking_call_of_method(call)) return;
  Holder& innermost = holders_of_object(*call.parent).back();
  if (innermost.call != call.parent)
    fail("not serial", *call.parent, "goes on beside " + describe(*innermost.call));
  innermost.lends = false;
}

void TurnChecker::on_handler_start(const std::vector<Call*>& calls) {
  const Call& first = *calls[0];
  if (!is_serial(first.function) && !is_method(first.function)) return;
  if (is_serial(first.function)) enter(holders_of_function(first), first);
  if (first.subject != nullptr) enter(holders_of_object(first), first);
  for (const Call* call : calls) {
    check_order(*call);
    started_[kernel::current_process()].push_back(call);
  }
}

void TurnChecker::on_handler_end(const Call& first) {
  if (is_serial(first.function)) holders_of_function(first).pop_back();
  if (takes_objects_turn(first)) holders_of_object(first).pop_back();
}

std::vector<TurnChecker::Holder>& TurnChecker::holders_of_function(const Call& call) {
  return functions_[{kernel::current_process(), call.function}];
}

std::vector<TurnChecker::Holder>& TurnChecker::holders_of_object(const Call& call) {
  return objects_[{kernel::current_process(), call.subject}];
}

void TurnChecker::enter(std::vector<Holder>& holders, const Call& call) {
  if (!holders.empty() && !(holders.back().lends && holders.back().call->chain == call.chain))
    fail("not serial", call, "runs beside " + describe(*holders.back().call));
  holders.push_back({&call});
}

// A later attempt, a new connection and a wait for a value each put a call further back.
void TurnChecker::check_order(const Call& call) const {
  const auto started = started_.find(kernel::current_process());
  if (started == started_.end() || call.options.retry ||
      history_.were_separated(only(call.caller), only(call.target), call.start))
    return;
  // A call that comes back to an actor overtakes those that wait for it.
  const auto may_have_come_back = [&](const Call& later) {
    return is_method(later.function) && later.chain != &later &&
           std::ranges::any_of(started->second, [&](const Call* holder) {
             return holder != &later && holder->subject == later.subject && holder->chain == later.chain;
           });
  };
  for (const Call* other : started->second) {
    if (other->process == call.process && other->id >= call.accepted_before &&
        (call.subject == nullptr ? call.function == other->function : call.subject == other->subject) &&
        !may_have_come_back(*other))
      fail("out of order", call, "runs after " + describe(*other));
  }
}

}  // namespace tensorcall::simulation
