// The core's errors as the classes of tensorcall._errors. Needs the GIL.
#pragma once

#include <string>
#include <string_view>

#include "python/native/gil.h"
#include "rpc/message/failure.h"

namespace tensorcall::python {

void translate_errors();

// Takes over the result of a Python C API function, or throws the error that it set.
inline nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

// For messages, which may hold any bytes or any code points.
nb::str to_message(std::string_view text);
std::string from_message(nb::handle object);
// Its repr, cut short if that is huge.
std::string shown(nb::handle object);

// The UTF-8 of a str, for as long as that lives. Throws a UsageError that starts with `what`.
std::string_view to_name(nb::handle name, std::string_view what);

// Rethrows the error that is being handled as a SerializationError that starts with `context`.
// A DeviceError stays one, and KeyboardInterrupt and its like pass unchanged.
[[noreturn]] void rethrow_in(std::string_view context, bool may_have_run = false);

// The same for a caller, who is told whether its handler ran.
rpc::Failure failure_to_convert(std::string_view context, bool ran);

}  // namespace tensorcall::python
