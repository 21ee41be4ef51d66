// How torch.save names the element type of a tensor.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include <tensorcall/dtype.h>

namespace tensorcall::serde {

// The dtypes that have a storage class in the module `torch`. Newer ones use an untyped storage, and pass
// the dtype to _rebuild_tensor_v3.
inline constexpr std::array<std::pair<DType, std::string_view>, 12> kStorageClasses = {{
    {DType::float32, "FloatStorage"},
    {DType::bfloat16, "BFloat16Storage"},
    {DType::float16, "HalfStorage"},
    {DType::float64, "DoubleStorage"},
    {DType::int64, "LongStorage"},
    {DType::int32, "IntStorage"},
    {DType::int16, "ShortStorage"},
    {DType::int8, "CharStorage"},
    {DType::uint8, "ByteStorage"},
    {DType::boolean, "BoolStorage"},
    {DType::complex64, "ComplexFloatStorage"},
    {DType::complex128, "ComplexDoubleStorage"},
}};

// Those of _rebuild_qtensor, but for the two that pack several elements into a byte.
inline constexpr std::array<std::pair<DType, std::string_view>, 3> kQuantizedStorageClasses = {{
    {DType::qint8, "QInt8Storage"},
    {DType::quint8, "QUInt8Storage"},
    {DType::qint32, "QInt32Storage"},
}};

// Empty if there is none.
constexpr std::string_view storage_class(
    DType dtype, std::span<const std::pair<DType, std::string_view>> classes = kStorageClasses) noexcept {
  for (const auto& [each, name] : classes) {
    if (each == dtype) return name;
  }
  return {};
}

// By the name after "torch.".
inline std::optional<DType> find_dtype(std::string_view name) noexcept {
  for (std::size_t i = 0; i != detail::kDTypeCount; ++i) {
    if (name == to_string(static_cast<DType>(i))) return static_cast<DType>(i);
  }
  return std::nullopt;
}

constexpr bool is_complex(DType dtype) noexcept {
  return (dtype >= DType::complex32 && dtype <= DType::complex128) || dtype == DType::bcomplex32;
}

// PyTorch cannot rebuild these without a scale and a zero point.
constexpr bool is_quantized(DType dtype) noexcept {
  return dtype >= DType::qint8 && dtype <= DType::quint2x4;
}

}  // namespace tensorcall::serde
