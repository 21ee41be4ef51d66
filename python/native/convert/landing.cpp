#include "python/native/convert/landing.h"

#include <nanobind/stl/optional.h>

#include <tensorcall/detail/value_access.h>
#include <tensorcall/error.h>

#include "python/native/convert/numpy.h"
#include "python/native/convert/torch.h"
#include "python/native/errors.h"
#include "python/native/memory/streams.h"
#include "serde/torch/names.h"

namespace tensorcall::python {
namespace {

using namespace nb::literals;
using detail::ValueAccess;

core::InTransit* transit_of(const Value& tensor) noexcept {
  return core::InTransit::of(ValueAccess::tensor(tensor).buffer);
}

bool is_on_cpu(const Value& tensor) noexcept { return ValueAccess::tensor(tensor).buffer.device().is_cpu(); }

// A DLPack producer for a tensor that is in transit on a GPU.
struct Transit {
  // DLPack's names for the default stream are CUDA's own.
  nb::object capsule(std::optional<std::intptr_t> stream, const nb::kwargs& /*options*/) const {
    if (stream != -1) transit_of(tensor)->use_on(reinterpret_cast<void*>(stream.value_or(0)));
    return to_dlpack(tensor, Types::all);
  }
  nb::tuple device() const { return nb::make_tuple(dlpack::kCuda, transit_of(tensor)->destination().index); }

  Value tensor;
};

const Torch& torch_for_cuda() {
  if (const Torch* torch = Torch::if_installed()) return *torch;
  throw DeviceError(
      "a CUDA tensor needs PyTorch, which the receiver lacks: install it there, or get arrays with "
      "ProcessGroupAgent(receive_cuda_on=\"cpu\")");
}

nb::object torch_cuda() { return nb::module_::import_("tensorcall._torch_cuda"); }

// None if the receiver's CuPy or JAX cannot hold it.
nb::object land_in_array(const Value& tensor, std::optional<int> gpu) {
  const detail::TensorBody& body = ValueAccess::tensor(tensor);
  const bool is_cupy = (body.traits & detail::kCupy) != 0;
  if (is_cupy && !gpu) return nb::none();
  const nb::object adapter =
      nb::module_::import_("tensorcall._values").attr("installed_adapter")(is_cupy ? "cupy" : "jax");
  if (adapter.is_none()) return nb::none();
  return adapter.attr("land")(is_on_cpu(tensor) ? make_array(tensor) : nb::cast(Transit{tensor}),
                              to_message(to_string(body.dtype)), gpu);
}

nb::object tuple_of(const Shape& extents) {
  nb::object tuple = checked(PyTuple_New(std::ssize(extents)));
  for (std::size_t i = 0; i != extents.size(); ++i)
    PyTuple_SET_ITEM(tuple.ptr(), i, nb::int_(extents[i]).release().ptr());
  return tuple;
}

}  // namespace

// Null unless a copy of its bytes as they lie will do.
nb::object Landing::make_room_for(const detail::TensorBody& body, core::InTransit& transit) {
  const nb::handle dtype = torch_for_cuda().dtype_for(body.dtype);
  if (!transit.is_at_destination() || body.layout == detail::Layout::scattered || body.nbytes == 0 ||
      (body.traits & detail::kConjugate) != 0 || dtype.is_none() || serde::is_quantized(body.dtype)) {
    return {};
  }
  const int gpu = transit.destination().index;
  if (!room_for_) room_for_ = torch_cuda().attr("room_for");
  nb::object room = room_for_(tuple_of(body.shape), tuple_of(body.strides), dtype, gpu);
  // A mode of PyTorch's may have made something that has no memory.
  if (!torch_for_cuda().is_tensor(room) || torch_for_cuda().is_subclass(room)) return {};
  if (gpu != gpu_) finish();
  if (targets_.empty()) stream_ = current_stream(gpu_ = gpu);
  auto* const to = static_cast<std::byte*>(PyLong_AsVoidPtr(room.attr("data_ptr")().ptr()));
  if (const std::byte* twin = transit.twin_on_host(body.data)) {
    uploads_.push_back({to, twin, body.nbytes});
  } else {
    transit.use_on(stream_);
    copies_.push_back({to, body.data, body.nbytes});
  }
  return targets_.emplace_back(std::move(room));
}

nb::object Landing::land_in_torch(const Value& tensor, core::InTransit& transit) {
  const detail::TensorBody& body = ValueAccess::tensor(tensor);
  nb::object copy = make_room_for(body, transit);
  if (!copy) {
    const auto plain = ValueAccess::make(
        Value::Kind::tensor,
        detail::make_ref<const detail::TensorBody>(Buffer(body.buffer), body.dtype, body.shape, body.strides,
                                                   body.traits & detail::kConjugate));
    copy = torch_cuda().attr("copy_to")(view_of(plain, detail::kTorch), transit.destination().index);
  }
  return torch_for_cuda().with_traits(std::move(copy), body.traits);
}

void Landing::queue_copies() {
  copy_all(gpu_, copies_, stream_, uploads_);
  copies_.clear();
  uploads_.clear();
  targets_.clear();
}

nb::object Landing::land(const Value& tensor) {
  const bool is_array =
      kind_ == 0 && (ValueAccess::tensor(tensor).traits & (detail::kCupy | detail::kJax)) != 0;
  if (core::InTransit* transit = transit_of(tensor)) {
    nb::object copy = nb::none();
    transit->beside_captures([&] {
      if (is_array) copy = land_in_array(tensor, transit->destination().index);
      if (copy.is_none()) copy = land_in_torch(tensor, *transit);
    });
    return copy;
  }
  if (is_array && is_on_cpu(tensor)) {
    if (nb::object array = land_in_array(tensor, std::nullopt); !array.is_none()) return array;
  }
  nb::object view = view_of(tensor, kind_);
  if (!is_on_cpu(tensor)) torch_cuda().attr("extend_record_stream")();
  return view;
}

nb::object view_of(const Value& tensor, std::uint8_t kind) {
  const detail::TensorBody& body = ValueAccess::tensor(tensor);
  if (!is_on_cpu(tensor)) {
    nb::object view = torch_for_cuda().make(tensor);
    if (core::InTransit* transit = transit_of(tensor))
      transit->use_on(current_stream(body.buffer.device().index));
    return view;
  }
  if (kind == 0 || (body.traits & detail::kScalar) != 0) kind = body.traits;
  if ((kind & detail::kNumpy) != 0) return make_array(tensor);
  // A tensor from C++ is of neither kind, and is no reason to import PyTorch if NumPy will do.
  const bool wants_torch = (kind & detail::kTorch) != 0 || !numpy_has(body.dtype);
  const Torch* torch = wants_torch ? Torch::if_installed() : Torch::if_imported();
  return torch != nullptr ? torch->make(tensor) : make_array(tensor);
}

void bind_landing(nb::module_& module) {
  module.attr("CUPY_TRAIT") = detail::kCupy;
  module.attr("JAX_TRAIT") = detail::kJax;
  nb::class_<Transit>(module, "Transit")
      .def("__dlpack__", &Transit::capsule, "stream"_a = nb::none(), "options"_a)
      .def("__dlpack_device__", &Transit::device);
}

}  // namespace tensorcall::python
