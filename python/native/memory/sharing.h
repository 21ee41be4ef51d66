// Tells tensorcall._sharing which of PyTorch's tensors lie in memory that other processes see. Needs the GIL.
#pragma once

#include <tensorcall/buffer.h>

#include "python/native/gil.h"

namespace tensorcall::python {

// For a tensor that has just been made on that memory.
void mark_if_shared(nb::handle tensor, const Buffer& memory);

void bind_sharing(nb::module_& module);

}  // namespace tensorcall::python
