// tensorcall.save and tensorcall.load.
#pragma once

#include <cerrno>
#include <filesystem>

#include "python/native/gil.h"

namespace tensorcall::python {

// Runs `work` without the GIL, and raises what the system refuses as `open` would.
template <class Work>
void on_files(Work work) {
  try {
    interruptibly(work);
  } catch (const std::filesystem::filesystem_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrnoWithFilename(PyExc_OSError, error.path1().c_str());
    throw nb::python_error();
  }
}

void bind_files(nb::module_& module);

}  // namespace tensorcall::python
