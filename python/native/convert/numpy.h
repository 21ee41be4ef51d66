// NumPy arrays, through the buffer protocol. Needs the GIL.
#pragma once

#include <optional>

#include <tensorcall/value.h>

#include "python/native/gil.h"

namespace tensorcall::python {

// Whether NumPy has the dtype without an extension.
bool numpy_has(DType dtype) noexcept;

// Nothing unless it is an ndarray of aligned, native numbers.
std::optional<Value> read_array(nb::handle object);
// Null unless it is an ndarray of objects: a list of those, without the repeats of a broadcast.
nb::object objects_in_array(nb::handle object);
nb::object make_array(Value tensor);
// For an ndarray that nothing else refers to: whether that holds for its memory too.
bool has_memory_to_itself(nb::handle array);

void bind_numpy(nb::module_& module);

}  // namespace tensorcall::python
