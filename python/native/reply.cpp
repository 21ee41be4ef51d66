#include "python/native/reply.h"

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

Reply::Reply(rpc::Answer& answer, nb::handle result, bool has_turn) : answer_(answer), has_turn_(has_turn) {
  unless_it_fails([&] {
    if (answer.maker) return take(kept(result), false);
    if (const Encoded* encoded = Encoded::in(result)) {
      if (!encoded->can_be_result)
        throw SerializationError("an Encoded can be a result only if it holds one positional value");
      return take(encoded->message);
    }
    Value value = read(result);
    take(std::move(value), !exposure_.is_empty());
    require_unwritten();
  });
}

Value Reply::read(nb::handle result) {
  std::optional<Value> value;
  if (Converted* converted = Converted::in(result)) {
    result = converted->result;
    value = to_value(result, exposure_, snapshot_.emplace(std::move(converted->snapshot)));
  } else if (value = to_value_if_common(result, exposure_); !value) {
    exposure_ = {};
    const bool is_shared = Py_REFCNT(result.ptr()) != 1;
    snapshot_ = must_copy() ? Snapshot(answer_.link(), result, is_shared) : Snapshot();
    value = to_value(result, exposure_, *snapshot_);
  }
  result_ = nb::borrow(result);
  return std::move(*value);
}

void Reply::require_unwritten() const {
  if (!must_copy()) return;
  exposure_.require_unwritten();
  if (snapshot_) snapshot_->require_unwritten();
}

void Reply::park() {
  if (failure_ || !captured_) return;
  failure_ = answer_.park(*captured_);
  if (failure_) captured_.reset();
}

void Reply::send() {
  if (!failure_ && result_ && exposure_.has_lazy_bits()) {
    unless_it_fails([&] {
      take(to_value(result_, Use::send), true);
      require_unwritten();
    });
  }
  // Its copies can be handed over only if the message alone has them.
  snapshot_.reset();
  const Unlocked unlocked;
  if (failure_) return answer_.refuse(*failure_);
  captured_ ? answer_.reply(*captured_) : answer_.reply(value_, detail::Guard::sender);
}

void Reply::take(Value value, bool is_exposed) {
  if (is_exposed && must_copy()) {
    captured_ = answer_.encode(value, detail::Guard::none);
  } else {
    value_ = std::move(value);
  }
}

void Reply::take(const rpc::Encoded& encoded) {
  captured_ = encoded;
  const Unlocked unlocked;
  answer_.link().engine().stage(captured_->frame, core::Staging::at_once);
}

}  // namespace tensorcall::python
