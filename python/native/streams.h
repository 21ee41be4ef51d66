// The CUDA stream that the core orders a thread's tensors on, which is PyTorch's current one.
#pragma once

#include "python/native/gil.h"

namespace tensorcall::python {

// On any thread. One that holds the GIL keeps it, so that no other thread runs meanwhile. Null is the default
// stream, as it is until PyTorch has started CUDA. Throws DeviceError.
void* current_stream(int index);

void bind_streams(nb::module_& module);

}  // namespace tensorcall::python
