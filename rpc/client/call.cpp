#include "rpc/client/call.h"

#include <fmt/core.h>

#include "core/memory/small_object_depot.h"
#include "core/trace/text.h"
#include "rpc/client/borrowed_memory.h"
#include "rpc/engine.h"
#include "rpc/message/failure.h"
#include "serde/codec.h"

namespace tensorcall::rpc {

static_assert(sizeof(Call) <=
                  core::small_object_depot::block_size(core::small_object_depot::kSizeClasses - 1),
              "a larger call would go to the heap each time");

[[gnu::hot]] bool Call::wait(Duration timeout) {
  if (timeout <= Duration::zero()) return ready();
  const Scheduler::Waiting waiting;
  const CallerMarks::Blocked blocked(marks);
  return link->wait(*this, timeout);
}

void Call::abandon() noexcept {
  if (lineage().forked()) return;
  if (destination) destination->abandon(is_blocking);
  end_borrow(*this);
}

bool Call::cancel() noexcept { return link->outgoing().cancel(*this); }

void Call::execute(std::unique_ptr<detail::Task> task) noexcept {
  lineage().forked() ? task->run() : link->engine().scheduler().post_or_run(std::move(task));
}

[[gnu::hot]] Value Call::take() {
  if (!destination) return take_as_received();
  const Value result = take_as_received();
  return destination->store(result, describe());
}

[[gnu::hot]] Value Call::take_as_received() {
  rethrow();
  if (preamble.kind == serde::Kind::failure) decode_failure(frame).raise(describe());
  if (destination) destination->require_not_abandoned(describe());
  Value result = decode(preamble, frame, refs.get());
  frame.parts.clear();
  refs = {};
  return result;
}

[[gnu::hot]] Value Call::decode(const serde::Preamble& head, Frame& body,
                                const MessageReferences* listed) const {
  const core::TraceScope decoding(link->tracer(), core::Category::decode, function);
  detail::Values values;
  try {
    serde::decode(head, body, link->engine().intake().limits, values,
                  listed != nullptr ? listed->listed : std::span<const Value>());
  } catch (const SerializationError& error) {
    throw SerializationError(fmt::format("cannot read the result of the {}: {}", describe(), error.what()),
                             true);
  } catch (const DeviceError& error) {
    throw DeviceError(fmt::format("the {} ran, but its result cannot arrive: {}", describe(), error.what()),
                      true);
  }
  return values.empty() ? Value() : std::move(values[0]);
}

void Call::reject(const std::exception& mismatch) const {
  throw TypeError(fmt::format("the {} has a result of another type: {}", describe(), mismatch.what()), true);
}

// A call ends under its link's lock, and the task must not wait for a handler's place.
void Call::on_end(std::unique_ptr<Task> task) noexcept {
  on_ready(make_trigger([&scheduler = link->engine().scheduler(), task = std::move(task)]() mutable {
    scheduler.post_urgent(std::move(task));
  }));
}

std::exception_ptr Call::find_error() const noexcept {
  try {
    if (!error() && preamble.kind == serde::Kind::failure) decode_failure(frame).raise(describe());
    return error();
  } catch (const Error&) {
    return std::current_exception();
  }
}

core::Time Call::time_to_ask() const noexcept {
  const bool is_for_each_item = items != nullptr && timeout == kNoTimeout;
  return CallStatuses::time_to_ask(deadline, is_for_each_item ? items->wait_timeout() : timeout);
}

std::string Call::describe() const {
  if (function == detail::kFetch) return fmt::format("fetch from {}", link->peer());
  return fmt::format("call of '{}' on {}", core::escaped_name(function), core::escaped(link->peer()));
}

}  // namespace tensorcall::rpc
