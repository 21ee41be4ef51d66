#include "python/native/convert/cupy.h"

#include <tensorcall/detail/value_access.h>

#include "python/native/convert/dlpack.h"

namespace tensorcall::python {

Cupy::Cupy()
    : module_(nb::handle(PyImport_GetModuleDict()).attr("get")("cupy")),
      array_type_(nb::getattr(module_, "ndarray", nb::none())) {}

std::optional<Cupy::Array> Cupy::read(nb::handle object) const {
  using namespace nb::literals;
  if (array_type_.is_none() ||
      PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(array_type_.ptr())) == 0)
    return std::nullopt;
  try {
    constexpr int kNoOrdering = -1;
    const nb::object capsule = object.attr("__dlpack__")("stream"_a = kNoOrdering);
    Value tensor = from_dlpack(capsule, capsule, detail::kCupy);
    const int gpu = detail::ValueAccess::tensor(tensor).buffer.device().index;
    const nb::object stream = module_.attr("cuda").attr("get_current_stream")(gpu).attr("ptr");
    return Array{std::move(tensor), PyLong_AsVoidPtr(stream.ptr())};
  } catch (const std::exception&) {
    return std::nullopt;  // A pickle may leave it out. If not, the message's own reading says what is wrong.
  }
}

}  // namespace tensorcall::python
