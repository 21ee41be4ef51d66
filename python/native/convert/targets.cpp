#include "python/native/convert/targets.h"

#include "core/values/target_matching.h"
#include "python/native/convert/numpy.h"
#include "python/native/convert/torch.h"
#include "python/native/convert/values.h"

namespace tensorcall::python {

Value to_targets(nb::handle outline) {
  if (PyList_Check(outline.ptr())) {
    std::vector<Value> items;
    for (const nb::handle item : outline) items.push_back(to_targets(item));
    return Value::list(std::move(items));
  }
  if (PyDict_Check(outline.ptr())) {
    std::vector<Value::Entry> entries;
    for (const auto& [key, item] : nb::borrow<nb::dict>(outline)) {
      if (!PyUnicode_CheckExact(key.ptr()) && !PyLong_CheckExact(key.ptr())) return {};
      entries.emplace_back(to_value(key, Use::encode), to_targets(item));
    }
    return Value::dict(std::move(entries));
  }
  std::optional<Value> tensor = read_array(outline);
  if (const Torch* torch = Torch::if_imported(); !tensor && torch != nullptr)
    tensor = torch->read_in_place(outline);
  return tensor && core::why_no_target(detail::ValueAccess::tensor(*tensor)) == nullptr ? std::move(*tensor)
                                                                                        : Value();
}

}  // namespace tensorcall::python
