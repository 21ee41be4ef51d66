#include "python/native/files.h"

#include <filesystem>

#include <fmt/core.h>

#include "python/native/errors.h"
#include "python/native/values.h"
#include "serde/file/file.h"

namespace tensorcall::python {
namespace {

using namespace nb::literals;

std::filesystem::path to_path(nb::handle path) {
  PyObject* encoded = nullptr;
  if (PyUnicode_FSConverter(path.ptr(), static_cast<void*>(&encoded)) == 0) throw nb::python_error();
  return nb::steal<nb::bytes>(encoded).c_str();
}

void save(nb::handle object, nb::handle path) {
  const std::filesystem::path target = to_path(path);
  Value value;
  try {
    value = to_value(object, Use::save);
  } catch (...) {
    rethrow_in(fmt::format("cannot save '{}'", target.native()));
  }
  on_files([&] { serde::save_file(value, target); });
}

nb::object load(nb::handle path, bool map, nb::handle tensors) {
  const std::filesystem::path source = to_path(path);
  const Receiver receiver{.kind = tensor_kind(tensors)};
  serde::Loaded loaded;
  on_files([&] { loaded = serde::load_file(source, map); });
  try {
    // In one go, so that a tensor is the same object in both.
    return to_python(Value::tuple({std::move(loaded.value), Value::list(std::move(loaded.attributes))}),
                     receiver);
  } catch (...) {
    rethrow_in(fmt::format("cannot load '{}'", source.native()));
  }
}

}  // namespace

void bind_files(nb::module_& module) {
  module.def("save", &save, "obj"_a.none(), "path"_a);
  module.def("load", &load, "path"_a, "map"_a, "tensors"_a.none());
}

}  // namespace tensorcall::python
