// Tensors from and to DLPack capsules, with no copy. Needs the GIL.
#pragma once

#include <cstdint>
#include <optional>

#include <tensorcall/value.h>

#include "python/native/gil.h"

namespace tensorcall::python {

// A tensor of memory that `owner` keeps alive. `data` points to the element at index zero.
Value borrow_tensor(nb::object owner, const void* data, DType dtype, const Shape& shape, const Shape& strides,
                    std::uint8_t traits);

// The capsule stays unused, so it owns the memory for as long as it lives. `dtype` replaces the capsule's.
Value from_dlpack(nb::handle capsule, nb::object owner, std::uint8_t traits, std::optional<DType> dtype = {});

// Whether every consumer knows the dtype.
bool is_basic(DType dtype) noexcept;

// Any other dtype becomes the integer of its size.
nb::object to_dlpack(const Value& tensor);

}  // namespace tensorcall::python
