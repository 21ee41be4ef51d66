#include "python/native/exposure.h"

#include <algorithm>

#include <tensorcall/detail/value_access.h>
#include <tensorcall/error.h>

#include "python/native/numpy.h"
#include "python/native/torch.h"

namespace tensorcall::python {

void Exposure::add_array(nb::handle array, const Value& value, Handle handle) {
  const detail::TensorBody& body = detail::ValueAccess::tensor(value);
  if (handle == Handle::borrowed ||
      (handle == Handle::only && body.nbytes >= kWorthAsking && has_memory_to_itself(array))) {
    return body.buffer.storage()->mark_stable();
  }
  is_empty_ = false;
}

void Exposure::add_tensor(nb::handle tensor, const Value& value, Handle handle) {
  const Torch& torch = *Torch::if_imported();
  const detail::TensorBody& body = detail::ValueAccess::tensor(value);
  const bool is_large = body.nbytes >= kWorthAsking;
  const bool is_stable = handle == Handle::borrowed ||
                         (handle == Handle::only && is_large && torch.has_memory_to_itself(tensor, body));
  is_stable ? body.buffer.storage()->mark_stable() : add_other();
  const bool is_watched = !is_stable && is_large;
  tensors_.push_back({nb::borrow(tensor), body.dtype, is_watched ? torch.version_of(tensor) : std::nullopt});
}

void Exposure::require_unwritten() const {
  for (const Tensor& tensor : tensors_) {
    if (!tensor.version || tensor.version == Torch::if_imported()->version_of(tensor.object)) continue;
    throw SerializationError(
        "another thread wrote to one of its tensors while that was being copied. Guard both with one lock or "
        "one serial function, or return tc.borrow(...) if a mix of old and new elements does no harm");
  }
}

bool Exposure::has_lazy_bits() const {
  return std::any_of(tensors_.begin(), tensors_.end(), [](const Tensor& tensor) {
    return Torch::if_imported()->has_lazy_bits(tensor.object, tensor.dtype);
  });
}

}  // namespace tensorcall::python
