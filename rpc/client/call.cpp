#include "rpc/client/call.h"

#include <fmt/core.h>

#include "core/trace/text.h"
#include "rpc/client/borrowed_memory.h"
#include "rpc/engine.h"
#include "rpc/message/failure.h"
#include "serde/codec.h"

namespace tensorcall::rpc {

bool Call::wait(Duration timeout) {
  if (timeout <= Duration::zero()) return ready();
  const Scheduler::Waiting waiting;
  return link->wait(*this, timeout);
}

void Call::abandon() noexcept {
  if (!lineage().forked()) end_borrow(*this);
}

bool Call::cancel() noexcept { return link->outgoing().cancel(*this); }

void Call::execute(std::unique_ptr<detail::Task> task) noexcept {
  if (lineage().forked() || task->only_posts_others()) return task->run();
  link->engine().scheduler().post(std::move(task));
}

Value Call::take() {
  rethrow();
  if (preamble.kind == serde::Kind::failure) decode_failure(frame).raise(describe());
  const core::TraceScope decoding(link->tracer(), core::Category::decode, function);
  detail::Values values;
  try {
    serde::decode(preamble, frame, link->engine().intake().limits, values,
                  refs ? refs->listed : std::span<const Value>());
  } catch (const SerializationError& error) {
    throw SerializationError(fmt::format("cannot read the result of the {}: {}", describe(), error.what()),
                             true);
  } catch (const DeviceError& error) {
    throw DeviceError(fmt::format("the {} ran, but its result cannot arrive: {}", describe(), error.what()),
                      true);
  }
  frame.parts.clear();
  refs = {};
  return values.empty() ? Value() : std::move(values[0]);
}

void Call::reject(const std::exception& mismatch) const {
  throw TypeError(fmt::format("the {} has a result of another type: {}", describe(), mismatch.what()), true);
}

// A call ends under its link's lock, and the task must not wait for a handler's place.
void Call::on_end(std::unique_ptr<Task> task) noexcept {
  struct Trigger final : Task {
    Trigger(Scheduler& scheduler, std::unique_ptr<Task> task) : scheduler(scheduler), task(std::move(task)) {}
    bool only_posts_others() const noexcept override { return true; }
    void run() noexcept override { scheduler.post_urgent(std::move(task)); }

    Scheduler& scheduler;
    std::unique_ptr<Task> task;
  };
  on_ready(std::make_unique<Trigger>(link->engine().scheduler(), std::move(task)));
}

std::exception_ptr Call::find_error() const noexcept {
  try {
    if (!error() && preamble.kind == serde::Kind::failure) decode_failure(frame).raise(describe());
    return error();
  } catch (const Error&) {
    return std::current_exception();
  }
}

std::string Call::describe() const {
  if (function == detail::kFetch) return fmt::format("fetch from {}", link->peer());
  return fmt::format("call of '{}' on {}", core::escaped_name(function), core::escaped(link->peer()));
}

}  // namespace tensorcall::rpc
