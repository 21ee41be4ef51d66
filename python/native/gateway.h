// The Thrift gateway, for Python.
#pragma once

#include "python/native/gil.h"

namespace tensorcall::python {

void bind_gateway(nb::module_& module);

}  // namespace tensorcall::python
