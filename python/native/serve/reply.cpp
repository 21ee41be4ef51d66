#include "python/native/serve/reply.h"

#include <tensorcall/detail/value_access.h>

#include "python/native/encoded.h"
#include "python/native/errors.h"
#include "python/native/references.h"

namespace tensorcall::python {

template <class Work>
void Reply::unless_it_fails(Work work) {
  try {
    const core::TraceScope encoding(answer_.link().tracer(), core::Category::encode);
    work();
  } catch (...) {
    failure_ = failure_to_convert("it ran, but its result cannot be sent", true);
  }
}

Reply::Reply(rpc::Answer& answer, nb::handle result, nb::handle classes, bool has_turn)
    : answer_(answer), classes_(classes), has_turn_(has_turn) {
  unless_it_fails([&] {
    if (answer.maker) {
      value_ = kept(result, classes);
      return;
    }
    if (answer.is_batch()) return take_rows(result);
    if (const Encoded* encoded = Encoded::in(result)) {
      if (!encoded->can_be_result)
        throw SerializationError("an Encoded can be a result only if it holds one positional value");
      is_shared_encoding_ = true;
      return take(encoded->message);
    }
    take(result);
  });
}

void Reply::take(nb::handle result) {
  if (Converted* converted = Converted::in(result))
    return take_with(std::move(converted->snapshot), converted->result);
  if (!take_if_common(result))
    take_with(must_copy() ? Snapshot(answer_.link(), result, Py_REFCNT(result.ptr()) != 1) : Snapshot(),
              result);
}

bool Reply::take_if_common(nb::handle result) {
  Exposure exposure;
  std::optional<Value> value = to_value_if_common(result, classes_, exposure);
  if (!value) return false;
  if (must_copy() && !exposure.is_empty()) {
    capture(*value, exposure);
  } else {
    value_ = std::move(*value);
  }
  return true;
}

void Reply::take_with(Snapshot snapshot, nb::handle result) {
  Exposure exposure;
  Value value = to_value(result, classes_, exposure, snapshot);
  if (!must_copy() || (exposure.is_empty() && snapshot.is_empty())) {
    value_ = std::move(value);
    return;
  }
  // First too, since memory that has been freed meanwhile must not be read.
  snapshot.require_unwritten();
  capture(value, exposure);
  snapshot.require_unwritten();
}

void Reply::capture(const Value& value, const Exposure& exposure) {
  captured_ = answer_.encode(value, detail::Guard::none);
  exposure.require_unwritten();
}

// A TensorDict knows its batch size, which its rows would keep.
void Reply::take_rows(nb::handle result) {
  Exposure exposure;
  Snapshot none;
  const Value value = to_value(result, classes_, exposure, none);
  if (detail::ValueAccess::tag(value) == detail::Tag::pickled &&
      value.items()[0].text().starts_with("tensordict."))
    throw SerializationError("a TensorDict cannot be split into rows: return its to_dict()");
  value_ = core::with_stable_tensors(value);
  exposure.require_unwritten();
}

void Reply::take(const rpc::Encoded& encoded) {
  captured_ = encoded;
  const Unlocked unlocked;
  answer_.link().engine().stage(captured_->frame, core::Staging::at_once);
}

void Reply::park() {
  if (failure_ || !captured_ || is_shared_encoding_) return;
  failure_ = answer_.park(*captured_);
  if (failure_) captured_.reset();
}

void Reply::send() {
  const Unlocked unlocked;
  if (failure_) return answer_.refuse(*failure_);
  captured_ ? answer_.reply(*captured_) : answer_.reply(value_, detail::Guard::sender);
}

detail::AfterItem Reply::send_as_item() {
  const Unlocked unlocked;
  if (failure_) return answer_.fail_item(std::move(*failure_));
  return captured_ ? answer_.send_item(*captured_) : answer_.send_item(value_);
}

void Reply::send_without_waiting(std::unique_ptr<detail::Task> then) {
  if (!failure_ && !captured_ && answer_.wants_result()) {
    unless_it_fails([&] {
      const Unlocked unlocked;
      captured_ = answer_.encode(value_, detail::Guard::sender);
    });
  }
  const bool has_result = captured_ && !failure_;
  if (!has_result) send();
  const Unlocked unlocked;
  has_result ? answer_.reply_without_waiting(std::move(*captured_), std::move(then)) : then->run();
}

}  // namespace tensorcall::python
