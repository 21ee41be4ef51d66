// A received tensor as an object of the library that it came from. Needs the GIL.
#pragma once

#include <cstdint>

#include <tensorcall/value.h>

#include "python/native/gil.h"

namespace tensorcall::python {

// `kind` is the receiver's. A CUDA tensor that was neither given nor shared is copied into memory from that
// library's own allocator.
nb::object land(const Value& tensor, std::uint8_t kind);

// A PyTorch tensor or NumPy array of the memory as it lies, which is ready on the current stream.
nb::object view_of(const Value& tensor, std::uint8_t kind);

void bind_landing(nb::module_& module);

}  // namespace tensorcall::python
