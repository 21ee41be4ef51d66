// The tensors that a call borrows for its result. Needs the GIL.
#pragma once

#include <tensorcall/value.h>

#include "python/native/gil.h"

namespace tensorcall::python {

// From lists and dicts of writable tensors and arrays on the CPU, as CallOptions::into. It has None for each
// one that no reply can be read into.
Value to_targets(nb::handle outline);

}  // namespace tensorcall::python
