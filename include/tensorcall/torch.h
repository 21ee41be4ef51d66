// Lets an at::Tensor be an argument or a result, at any depth. This header is optional and is all that needs
// libtorch: the library itself never links it.
//
// Neither direction copies. A tensor is sent as an owning tc::Tensor is, and arrives in Python as a
// torch.Tensor. It has no autograd history there.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <array>
#include <memory>
#include <string>
#include <utility>

#include <tensorcall/convert.h>
#include <tensorcall/cuda_stream.h>

namespace tensorcall {
namespace detail {

inline constexpr auto kScalarTypes = std::to_array<std::pair<DType, at::ScalarType>>({
    {DType::float32, at::kFloat},
    {DType::bfloat16, at::kBFloat16},
    {DType::float16, at::kHalf},
    {DType::float64, at::kDouble},
    {DType::int64, at::kLong},
    {DType::int32, at::kInt},
    {DType::int16, at::kShort},
    {DType::int8, at::kChar},
    {DType::uint8, at::kByte},
    {DType::boolean, at::kBool},
    {DType::uint16, at::kUInt16},
    {DType::uint32, at::kUInt32},
    {DType::uint64, at::kUInt64},
    {DType::complex32, at::kComplexHalf},
    {DType::complex64, at::kComplexFloat},
    {DType::complex128, at::kComplexDouble},
    {DType::float8_e4m3fn, at::kFloat8_e4m3fn},
    {DType::float8_e4m3fnuz, at::kFloat8_e4m3fnuz},
    {DType::float8_e5m2, at::kFloat8_e5m2},
    {DType::float8_e5m2fnuz, at::kFloat8_e5m2fnuz},
});

// The library orders its copies by its own current stream, which it cannot learn from libtorch.
inline void require_same_stream(c10::Device device) {
  if (!device.is_cuda()) return;
  const c10::Stream current = c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(device);
  if (current.native_handle() == CudaStreamScope::current(device.index())) return;
  throw UsageError("PyTorch's current stream on " + device.str() +
                   " is not tensorcall's: name it in a tc::CudaStreamScope");
}

}  // namespace detail

template <>
struct Converter<at::Tensor> {
  // An undefined tensor is None.
  static Value to_value(const at::Tensor& given) {
    if (!given.defined()) return {};
    const auto type =
        std::ranges::find(detail::kScalarTypes, given.scalar_type(), [](auto each) { return each.second; });
    if (type == detail::kScalarTypes.end() || given.layout() != at::kStrided || given.is_nested() ||
        !(given.is_cpu() || given.is_cuda()))
      throw SerializationError(
          "only a dense at::Tensor of numbers, on the CPU or a GPU, can be sent, and not a " +
          given.toString());
    detail::require_same_stream(given.device());
    const auto tensor = std::make_shared<const at::Tensor>(given.detach().resolve_conj().resolve_neg());
    std::int64_t span = tensor->numel() != 0 ? 1 : 0;
    for (std::int64_t axis = 0; span != 0 && axis != tensor->dim(); ++axis)
      span += (tensor->size(axis) - 1) * tensor->stride(axis);
    Buffer memory = Buffer::adopt(tensor->const_data_ptr(), span * tensor->element_size(), tensor,
                                  given.is_cuda() ? Device::cuda(given.get_device()) : Device::cpu());
    return detail::ValueAccess::make(
        Value::Kind::tensor,
        detail::make_ref<const detail::TensorBody>(
            std::move(memory), type->first, std::span(tensor->sizes().data(), tensor->dim()),
            std::span(tensor->strides().data(), tensor->dim()),
            detail::kTorch | (given.requires_grad() ? detail::kRequiresGrad : 0)));
  }

  static at::Tensor from_value(Value&& value) {
    if (value.is_none()) return {};
    const bool requires_grad = value.kind() == Value::Kind::tensor &&
                               (detail::ValueAccess::tensor(value).traits & detail::kRequiresGrad) != 0;
    Tensor tensor = std::move(value).as<Tensor>();
    const auto type =
        std::ranges::find(detail::kScalarTypes, tensor.dtype(), [](auto each) { return each.first; });
    if (type == detail::kScalarTypes.end())
      throw TypeError("an at::Tensor cannot have the dtype " + std::string(to_string(tensor.dtype())));
    // PyTorch has no negative strides, and could outlive a view.
    if (tensor.buffer().is_view() ||
        std::ranges::any_of(tensor.strides(), [](std::int64_t step) { return step < 0; }))
      tensor = tensor.clone();
    const c10::Device device =
        tensor.device().is_cpu()
            ? c10::Device(c10::kCPU)
            : c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(tensor.device().index));
    detail::require_same_stream(device);
    return at::from_blob(
               tensor.data(), {tensor.shape().data(), tensor.shape().size()},
               {tensor.strides().data(), tensor.strides().size()}, [tensor](void* /*data*/) {},
               at::TensorOptions(type->second).device(device), device)
        .requires_grad_(requires_grad);
  }
};

}  // namespace tensorcall
