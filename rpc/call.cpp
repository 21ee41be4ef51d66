#include "rpc/call.h"

#include <fmt/core.h>

#include "rpc/engine.h"
#include "rpc/failure.h"
#include "serde/codec.h"

namespace tensorcall::rpc {

bool Call::wait(Duration patience) {
  if (patience <= Duration::zero()) return ready();
  const Scheduler::Waiting waiting;
  return link->wait(*this, patience);
}

void Call::abandon() noexcept {
  if (!lineage().forked()) link->end_borrow(*this);
}

bool Call::cancel() noexcept { return link->cancel(*this); }

void Call::execute(std::unique_ptr<detail::Task> task) noexcept {
  if (lineage().forked() || task->only_posts_others()) return task->run();
  link->engine().scheduler().post(std::move(task));
}

Value Call::take() {
  rethrow();
  if (preamble.kind == serde::Kind::failure) throw_failure(frame, describe());
  detail::Values values;
  try {
    serde::decode(preamble, frame, link->engine().intake().limits, values);
  } catch (const SerializationError& error) {
    throw SerializationError(fmt::format("cannot read the result of the {}: {}", describe(), error.what()),
                             true);
  } catch (const DeviceError& error) {
    throw DeviceError(fmt::format("the {} ran, but its result cannot arrive: {}", describe(), error.what()),
                      true);
  }
  frame.parts.clear();
  return values.empty() ? Value() : std::move(values[0]);
}

void Call::reject(const std::exception& mismatch) const {
  throw TypeError(fmt::format("the {} has a result of another type: {}", describe(), mismatch.what()), true);
}

std::string Call::describe() const { return fmt::format("call of '{}' on {}", function, link->peer()); }

}  // namespace tensorcall::rpc
