// The element types of tensors: all that PyTorch has, under PyTorch's names.
#pragma once

#include <complex>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include <tensorcall/detail/export.h>

namespace tensorcall {

// The numbers are those of the wire format. Elements travel bit for bit and are never interpreted.
enum class DType : std::uint8_t {
  boolean = 0,
  uint8 = 1,
  int8 = 2,
  uint16 = 3,
  int16 = 4,
  uint32 = 5,
  int32 = 6,
  uint64 = 7,
  int64 = 8,
  float16 = 9,
  bfloat16 = 10,
  float32 = 11,
  float64 = 12,
  complex32 = 13,
  complex64 = 14,
  complex128 = 15,
  float8_e4m3fn = 16,
  float8_e4m3fnuz = 17,
  float8_e5m2 = 18,
  float8_e5m2fnuz = 19,
  float8_e8m0fnu = 20,
  float4_e2m1fn_x2 = 21,
  bits1x8 = 22,
  bits2x4 = 23,
  bits4x2 = 24,
  bits8 = 25,
  bits16 = 26,
  // The stored integers of a quantized tensor, without its scale and zero point.
  qint8 = 27,
  quint8 = 28,
  qint32 = 29,
  quint4x2 = 30,
  quint2x4 = 31,
  // As in PyTorch, each of these takes a whole byte.
  uint1 = 32,
  uint2 = 33,
  uint3 = 34,
  uint4 = 35,
  uint5 = 36,
  uint6 = 37,
  uint7 = 38,
  int1 = 39,
  int2 = 40,
  int3 = 41,
  int4 = 42,
  int5 = 43,
  int6 = 44,
  int7 = 45,
  bcomplex32 = 46,
  float8_e5m3fnu = 47,
};

// Bytes per element.
constexpr std::size_t element_size(DType dtype) noexcept {
  using enum DType;
  switch (dtype) {
    case uint16:
    case int16:
    case float16:
    case bfloat16:
    case bits16:
      return 2;
    case uint32:
    case int32:
    case float32:
    case complex32:
    case bcomplex32:
    case qint32:
      return 4;
    case uint64:
    case int64:
    case float64:
    case complex64:
      return 8;
    case complex128:
      return 16;
    default:
      return 1;
  }
}

// The name after "torch.", such as "float32" or "bool".
TENSORCALL_API std::string_view to_string(DType dtype) noexcept;

namespace detail {

inline constexpr std::size_t kDTypeCount = static_cast<std::size_t>(DType::float8_e5m3fnu) + 1;

template <class T>
consteval DType dtype_for() {
  using enum DType;
  if constexpr (std::same_as<T, bool>) {
    return boolean;
  } else if constexpr (std::same_as<T, std::byte>) {
    return uint8;
  } else if constexpr (std::signed_integral<T> && sizeof(T) <= 8) {
    return sizeof(T) == 1 ? int8 : sizeof(T) == 2 ? int16 : sizeof(T) == 4 ? int32 : int64;
  } else if constexpr (std::unsigned_integral<T> && sizeof(T) <= 8) {
    return sizeof(T) == 1 ? uint8 : sizeof(T) == 2 ? uint16 : sizeof(T) == 4 ? uint32 : uint64;
  } else if constexpr (std::same_as<T, float>) {
    return float32;
  } else if constexpr (std::same_as<T, double>) {
    return float64;
  } else if constexpr (std::same_as<T, std::complex<float>>) {
    return complex64;
  } else {
    static_assert(std::same_as<T, std::complex<double>>,
                  "this type has no DType: pass a DType with untyped memory, or specialise dtype_of");
    return complex128;
  }
}

}  // namespace detail

// The DType of a C++ type. Specialise it for types of your own, such as a 16-bit float.
template <class T>
inline constexpr DType dtype_of = detail::dtype_for<T>();

}  // namespace tensorcall
