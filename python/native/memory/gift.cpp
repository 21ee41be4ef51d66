#include "python/native/memory/gift.h"

#include <tensorcall/detail/value_access.h>
#include <tensorcall/error.h>

#include "python/native/convert/values.h"
#include "python/native/memory/allocations.h"

namespace tensorcall::python {

Gift::Gift(nb::handle object) : tensor_(to_value(object, Use::encode)) {
  if (tensor_.kind() != Value::Kind::tensor)
    throw UsageError("give takes a dense tensor or an array of numbers");
  tensor_ = on_own_memory(tensor_).value_or(tensor_);
}

const Value& Gift::tensor() const {
  if (tensor_.is_none())
    throw SerializationError("a gift can be sent once, and this one has been: for more receivers, use share");
  return tensor_;
}

// As `tensorcall::give`, for a tensor that is already in its message. The core withdraws the offer if it is
// there twice.
void Gift::hand_over(bool may_move) {
  detail::Storage* storage = detail::ValueAccess::tensor(tensor()).buffer.storage();
  if (may_move && storage != nullptr && storage->unique() && storage->can_be_given()) storage->offer();
  tensor_ = {};
}

void bind_gift(nb::module_& module) {
  nb::class_<Gift>(module, "Gift", "A tensor that `give` has taken, for one message.")
      .def(nb::init<nb::handle>());
}

}  // namespace tensorcall::python
