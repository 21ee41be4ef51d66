#include "python/native/convert/numpy.h"

#include <array>
#include <bit>
#include <memory>
#include <string_view>

#include <tensorcall/convert.h>

#include "python/native/convert/dlpack.h"
#include "python/native/errors.h"

namespace tensorcall::python {
namespace {

// What a received array is a view of.
struct Memory {
  Buffer buffer;
};

int expose(PyObject* self, Py_buffer* view, int flags) {
  const Buffer& buffer = nb::inst_ptr<Memory>(self)->buffer;
  // NumPy takes a null pointer to mean that it should allocate.
  void* data = buffer.data() != nullptr ? static_cast<void*>(buffer.data()) : self;
  const bool read_only = buffer.storage() != nullptr && buffer.storage()->is_read_only();
  return PyBuffer_FillInfo(view, self, data, static_cast<Py_ssize_t>(buffer.size()), read_only ? 1 : 0,
                           flags);
}

// Guarded by the GIL, and never released.
nb::handle ndarray;
std::array<nb::handle, detail::kDTypeCount> dtypes;

nb::handle numpy_dtype(DType dtype) {
  nb::handle& known = dtypes[static_cast<std::size_t>(dtype)];
  if (!known) {
    const nb::module_ adapter = nb::module_::import_("tensorcall._numpy");
    ndarray = nb::object(adapter.attr("numpy").attr("ndarray")).release();
    known = adapter.attr("dtype_named")(to_message(to_string(dtype))).release();
  }
  return known;
}

// The struct module's letters. Any other byte order or alignment has a prefix.
std::optional<DType> dtype_for(std::string_view format, Py_ssize_t size) noexcept {
  using enum DType;
  const auto of_size = [&](std::array<DType, 4> by_width) {
    return by_width[std::countr_zero(static_cast<std::size_t>(size))];
  };
  if (format == "Zf") return complex64;
  if (format == "Zd") return complex128;
  if (format.size() != 1) return std::nullopt;
  if (format == "?") return boolean;
  if (format.find_first_of("bhilq") == 0) return of_size({int8, int16, int32, int64});
  if (format.find_first_of("BHILQ") == 0) return of_size({uint8, uint16, uint32, uint64});
  if (format.find_first_of("efd") == 0) return of_size({uint8, float16, float32, float64});
  return std::nullopt;
}

bool is_array(nb::handle object) noexcept {
  return std::string_view(Py_TYPE(object.ptr())->tp_name) == "numpy.ndarray";
}

bool has_metadata(nb::handle array) {
  static const nb::handle kDType = PyUnicode_InternFromString("dtype");
  static const nb::handle kMetadata = PyUnicode_InternFromString("metadata");
  return !nb::getattr(nb::getattr(array, kDType), kMetadata).is_none();
}

nb::object to_tuple(const Shape& dims, std::size_t scale) {
  nb::object tuple = checked(PyTuple_New(std::ssize(dims)));
  for (std::size_t i = 0; i != dims.size(); ++i)
    PyTuple_SET_ITEM(tuple.ptr(), i, nb::int_(dims[i] * static_cast<std::int64_t>(scale)).release().ptr());
  return tuple;
}

}  // namespace

bool numpy_has(DType dtype) noexcept {
  return dtype <= DType::complex128 && dtype != DType::bfloat16 && dtype != DType::complex32;
}

std::optional<Value> read_array(nb::handle object) {
  if (!is_array(object)) return std::nullopt;
  Py_buffer view;
  if (PyObject_GetBuffer(object.ptr(), &view, PyBUF_RECORDS_RO) != 0) {
    PyErr_Clear();  // It has a dtype that the protocol lacks.
    return std::nullopt;
  }
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> release(&view, &PyBuffer_Release);
  const std::optional<DType> dtype = dtype_for(view.format, view.itemsize);
  if (!dtype || has_metadata(object)) return std::nullopt;
  Shape shape;
  Shape strides;
  for (int i = 0; i != view.ndim; ++i) {
    if (view.strides[i] % view.itemsize != 0) return std::nullopt;
    shape.push_back(view.shape[i]);
    strides.push_back(view.strides[i] / view.itemsize);
  }
  return borrow_tensor(nb::borrow(object), view.buf, *dtype, shape, strides, detail::kNumpy);
}

nb::object objects_in_array(nb::handle object) {
  if (!is_array(object) || !object.attr("dtype").attr("kind").equal(nb::str("O"))) return {};
  // A broadcast view may have any number of elements, and has not been held against the limits yet.
  nb::list index;
  const nb::int_ one(1);
  for (const nb::handle stride : object.attr("strides"))
    index.append(
        checked(PySlice_New(nullptr, nb::cast<Py_ssize_t>(stride) == 0 ? one.ptr() : nullptr, nullptr)));
  index.append(nb::handle(Py_Ellipsis));
  return checked(PySequence_List(nb::object(object[nb::tuple(index)].attr("flat")).ptr()));
}

nb::object make_array(Value tensor) {
  const bool is_scalar = (detail::ValueAccess::tensor(tensor).traits & detail::kScalar) != 0;
  const auto elements = std::move(tensor).as<Tensor>();
  const nb::handle dtype = numpy_dtype(elements.dtype());
  nb::object array = ndarray(to_tuple(elements.shape(), 1), dtype, Memory{elements.buffer()},
                             static_cast<std::byte*>(elements.data()) - elements.buffer().data(),
                             to_tuple(elements.strides(), element_size(elements.dtype())));
  return is_scalar ? nb::object(array[nb::tuple()]) : array;
}

bool has_memory_to_itself(nb::handle array) {
  const nb::object base = array.attr("base");
  if (base.is_none()) return nb::cast<bool>(array.attr("flags").attr("owndata"));
  // The array has one reference to it, and this function another.
  if (Py_REFCNT(base.ptr()) > 2) return false;
  if (is_array(base)) return has_memory_to_itself(base);
  const detail::Storage* storage =
      nb::isinstance<Memory>(base) ? nb::inst_ptr<Memory>(base)->buffer.storage() : nullptr;
  return storage != nullptr && storage->unique() && storage->can_be_given();
}

void bind_numpy(nb::module_& module) {
  static const PyType_Slot kSlots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(&expose)}, {}};
  const nb::class_<Memory> memory(module, "Memory", nb::type_slots(kSlots));
}

}  // namespace tensorcall::python
