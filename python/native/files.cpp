#include "python/native/files.h"

#include <filesystem>

#include <fmt/core.h>

#include "python/native/convert/file_values.h"
#include "python/native/errors.h"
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
    value = to_file_value(object);
  } catch (...) {
    rethrow_in(fmt::format("cannot save '{}'", serde::escaped_path(target)));
  }
  on_files([&] { serde::save_file(value, target); });
}

nb::object load(nb::handle path, bool map, nb::handle tensors) {
  const std::filesystem::path source = to_path(path);
  const Receiver receiver{.kind = tensor_kind(tensors)};
  serde::Loaded loaded;
  on_files([&] { loaded = serde::load_file(source, map); });
  try {
    return from_file_value(std::move(loaded), receiver);
  } catch (...) {
    rethrow_in(fmt::format("cannot load '{}'", serde::escaped_path(source)));
  }
}

}  // namespace

void bind_files(nb::module_& module) {
  module.def("save", &save, "obj"_a.none(), "path"_a);
  module.def("load", &load, "path"_a, "map"_a, "tensors"_a.none());
}

}  // namespace tensorcall::python
