#include "python/native/serve/exposure.h"

#include <tensorcall/detail/value_access.h>

#include "python/native/convert/numpy.h"
#include "python/native/convert/torch.h"

namespace tensorcall::python {

void Exposure::add_array(nb::handle array, const Value& value, Handle handle) {
  const detail::TensorBody& body = detail::ValueAccess::tensor(value);
  if (handle == Handle::borrowed ||
      (handle == Handle::only && body.nbytes >= kWorthAsking && has_memory_to_itself(array))) {
    return body.buffer.storage()->mark_stable();
  }
  expose(array, body);
}

void Exposure::add_tensor(nb::handle tensor, const Value& value, Handle handle) {
  const Torch& torch = *Torch::if_imported();
  const detail::TensorBody& body = detail::ValueAccess::tensor(value);
  const bool is_stable =
      handle == Handle::borrowed ||
      (handle == Handle::only && body.nbytes >= kWorthAsking && torch.has_memory_to_itself(tensor, body));
  is_stable ? body.buffer.storage()->mark_stable() : expose(tensor, body);
}

void Exposure::expose(nb::handle object, const detail::TensorBody& body) {
  is_empty_ = false;
  if (body.nbytes < kWorthAsking) return;
  // Views share their base's counter, which a write to the other half of a double buffer advances too.
  const bool is_view = !nb::getattr(object, "_base", nb::none()).is_none();
  if (auto watch =
          WriteWatch::of(object, is_view ? WriteWatch::Signs::sample : WriteWatch::Signs::sample_and_counter))
    watches_.push_back(std::move(*watch));
}

void Exposure::require_unwritten() const {
  for (const WriteWatch& watch : watches_) watch.require_unwritten();
}

}  // namespace tensorcall::python
