#include "python/native/convert/landing.h"

#include <nanobind/stl/optional.h>

#include <tensorcall/detail/value_access.h>
#include <tensorcall/error.h>

#include "core/device/device_parts.h"
#include "python/native/convert/numpy.h"
#include "python/native/convert/torch.h"
#include "python/native/errors.h"
#include "python/native/memory/streams.h"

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

nb::object land_in_torch(const Value& tensor, int gpu) {
  torch_for_cuda();
  const detail::TensorBody& body = ValueAccess::tensor(tensor);
  const auto plain = ValueAccess::make(
      Value::Kind::tensor,
      detail::make_ref<const detail::TensorBody>(Buffer(body.buffer), body.dtype, body.shape, body.strides,
                                                 body.traits & detail::kConjugate));
  return torch_cuda().attr("land")(view_of(plain, detail::kTorch), gpu,
                                   (body.traits & detail::kParameter) != 0,
                                   (body.traits & detail::kRequiresGrad) != 0);
}

}  // namespace

nb::object land(const Value& tensor, std::uint8_t kind) {
  const bool is_array =
      kind == 0 && (ValueAccess::tensor(tensor).traits & (detail::kCupy | detail::kJax)) != 0;
  if (const core::InTransit* transit = transit_of(tensor)) {
    nb::object copy = nb::none();
    transit->beside_captures([&] {
      if (is_array) copy = land_in_array(tensor, transit->destination().index);
      if (copy.is_none()) copy = land_in_torch(tensor, transit->destination().index);
    });
    return copy;
  }
  if (is_array && is_on_cpu(tensor)) {
    if (nb::object array = land_in_array(tensor, std::nullopt); !array.is_none()) return array;
  }
  nb::object view = view_of(tensor, kind);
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
