// tensorcall.save and tensorcall.load.
#pragma once

#include <cerrno>
#include <system_error>

#include "python/native/gil.h"

namespace tensorcall::python {

// Runs `work` without the GIL, and raises what the system refuses as `open` would.
template <class Work>
void on_file(nb::handle path, Work work) {
  try {
    interruptibly(work);
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrnoWithFilenameObject(PyExc_OSError, path.ptr());
    throw nb::python_error();
  }
}

void bind_files(nb::module_& module);

}  // namespace tensorcall::python
