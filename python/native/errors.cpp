#include "python/native/errors.h"

#include <new>

#include <fmt/core.h>

#include <tensorcall/error.h>

#include "core/trace/text.h"

namespace tensorcall::python {
namespace {

nb::object error_class(const char* name) { return nb::module_::import_("tensorcall._errors").attr(name); }

const char* class_name(const Error& error) noexcept {
  if (dynamic_cast<const TimeoutError*>(&error) != nullptr) return "TimeoutError";
  if (dynamic_cast<const PeerLostError*>(&error) != nullptr) return "PeerLostError";
  if (dynamic_cast<const CancelledError*>(&error) != nullptr) return "CancelledError";
  if (dynamic_cast<const UnknownFunctionError*>(&error) != nullptr) return "UnknownFunctionError";
  if (dynamic_cast<const WrongArgumentsError*>(&error) != nullptr) return "WrongArgumentsError";
  if (dynamic_cast<const OverloadedError*>(&error) != nullptr) return "OverloadedError";
  if (dynamic_cast<const SerializationError*>(&error) != nullptr) return "SerializationError";
  if (dynamic_cast<const DeviceError*>(&error) != nullptr) return "DeviceError";
  if (dynamic_cast<const JoinError*>(&error) != nullptr) return "JoinError";
  if (dynamic_cast<const UsageError*>(&error) != nullptr) return "UsageError";
  return "Error";
}

nb::object make_error(nb::handle type, std::string_view message, bool may_have_run) {
  return type(to_message(core::escaped(message)), nb::arg("may_have_run") = may_have_run);
}

void raise(const Error& error) {
  if (must_end_quietly()) return PyErr_SetNone(PyExc_SystemExit);
  const nb::object type = error_class(class_name(error));
  PyErr_SetObject(type.ptr(), make_error(type, error.what(), error.may_have_run()).ptr());
}

}  // namespace

void translate_errors() {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      raise(error);
    }
  });
}

nb::str to_message(std::string_view text) {
  return nb::borrow<nb::str>(checked(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace")));
}

std::string from_message(nb::handle object) {
  const auto bytes = nb::borrow<nb::bytes>(
      checked(PyUnicode_AsEncodedString(nb::str(object).ptr(), "utf-8", "backslashreplace")));
  return {bytes.c_str(), bytes.size()};
}

std::string shown(nb::handle object) { return core::escaped_name(from_message(nb::repr(object))); }

std::string_view to_name(nb::handle name, std::string_view what) {
  if (!nb::isinstance<nb::str>(name))
    throw UsageError(fmt::format("{} is {}, but must be a str", what, shown(name)));
  Py_ssize_t size = 0;
  if (const char* text = PyUnicode_AsUTF8AndSize(name.ptr(), &size))
    return {text, static_cast<std::size_t>(size)};
  if (PyErr_ExceptionMatches(PyExc_UnicodeEncodeError) == 0) throw nb::python_error();
  PyErr_Clear();
  throw UsageError(
      fmt::format("{} is {}, which has a lone surrogate and so is not Unicode text", what, shown(name)));
}

void rethrow_in(std::string_view context, bool may_have_run) {
  try {
    throw;
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    if (error.matches(error_class("DeviceError")))
      throw DeviceError(fmt::format("{}: {}", context, core::escaped(from_message(error.value()))),
                        may_have_run);
    const nb::object type = error_class("SerializationError");
    const bool ours = error.matches(type);
    const std::string reason = from_message(ours ? error.value() : nb::repr(error.value()));
    const nb::object wrapped = make_error(type, fmt::format("{}: {}", context, reason), may_have_run);
    wrapped.attr("__cause__") =
        ours ? nb::object(error.value().attr("__cause__")) : nb::borrow(error.value());
    PyErr_SetObject(type.ptr(), wrapped.ptr());
    throw nb::python_error();
  } catch (const DeviceError& error) {
    throw DeviceError(fmt::format("{}: {}", context, error.what()), may_have_run);
  } catch (const Error& error) {
    throw SerializationError(fmt::format("{}: {}", context, error.what()), may_have_run);
  } catch (const std::bad_alloc&) {
    throw SerializationError(fmt::format("{}: there is not enough memory for it", context), may_have_run);
  }
}

rpc::Failure failure_to_convert(std::string_view context, bool ran) {
  using rpc::Failure;
  try {
    rethrow_in(context);
  } catch (const nb::python_error& error) {
    return {.kind = Failure::Kind::serialization, .text = from_message(error.value()), .ran = ran};
  } catch (const DeviceError& error) {
    return {.kind = Failure::Kind::device, .text = error.what(), .ran = ran};
  } catch (const std::exception& error) {
    return {.kind = Failure::Kind::serialization, .text = error.what(), .ran = ran};
  }
}

}  // namespace tensorcall::python
