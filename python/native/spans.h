// The user's own spans in a trace, for Python.
#pragma once

#include "python/native/gil.h"

namespace tensorcall::python {

void bind_spans(nb::module_& module);

}  // namespace tensorcall::python
