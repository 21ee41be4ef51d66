// tensorcall.save and tensorcall.load.
#pragma once

#include "python/native/gil.h"

namespace tensorcall::python {

void bind_files(nb::module_& module);

}  // namespace tensorcall::python
