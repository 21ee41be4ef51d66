// Half precision to float32 and back, without branches, so that loops over these are vectorised. Elements are
// read and written at any alignment.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include <tensorcall/dtype.h>

namespace tensorcall::training {

template <class T>
T element(const std::byte* elements, std::size_t index) noexcept {
  T value;
  std::memcpy(&value, elements + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void set_element(std::byte* elements, std::size_t index, T value) noexcept {
  std::memcpy(elements + index * sizeof(T), &value, sizeof(T));
}

inline float from_bfloat16(std::uint16_t bits) noexcept {
  return std::bit_cast<float>(std::uint32_t{bits} << 16);
}

// To the nearest, and ties to even.
inline std::uint16_t to_bfloat16(float value) noexcept {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
  return (is_nan ? bits | 0x400000 : bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

// Whether `widen` and `narrow` take it: float32, float16 or bfloat16.
constexpr bool fits_float32(DType dtype) noexcept {
  return dtype == DType::float32 || dtype == DType::float16 || dtype == DType::bfloat16;
}
void widen(const std::byte* elements, DType dtype, std::span<float> out) noexcept;
void narrow(std::span<const float> values, DType dtype, std::byte* out) noexcept;

}  // namespace tensorcall::training
