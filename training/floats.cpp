#include "training/floats.h"

#include <algorithm>

#include "training/vectorised.h"

namespace tensorcall::training {
namespace {

// Between the exponents of the two formats.
constexpr std::uint32_t kRebias = (127 - 15) << 23;

float from_float16(std::uint16_t half) noexcept {
  const std::uint32_t magnitude = half & 0x7fff;
  const auto subnormal = std::bit_cast<std::uint32_t>(static_cast<float>(half & 0x7fff) * 0x1p-24f);
  const std::uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 * kRebias : kRebias);
  return std::bit_cast<float>((magnitude < 0x400 ? subnormal : normal) | (std::uint32_t{half} >> 15 << 31));
}

std::uint16_t to_float16(float value) noexcept {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7fffffff;
  // The last place of a float near 0.5 is that of a subnormal half, so the addition does the rounding.
  const std::uint32_t subnormal =
      std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5f) & 0x7ff;
  const std::uint32_t normal = (magnitude - kRebias + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  const std::uint32_t half = magnitude > 0x7f800000            ? 0x7e00
                             : magnitude < kRebias + (1 << 23) ? subnormal
                                                               : std::min<std::uint32_t>(normal, 0x7c00);
  return half | (bits >> 31 << 15);
}

}  // namespace

void widen(const std::byte* elements, DType dtype, std::span<float> out) noexcept {
  vectorised([=] {
    if (dtype == DType::float16) {
      for (std::size_t i = 0; i != out.size(); ++i)
        out[i] = from_float16(element<std::uint16_t>(elements, i));
    } else if (dtype == DType::bfloat16) {
      for (std::size_t i = 0; i != out.size(); ++i)
        out[i] = from_bfloat16(element<std::uint16_t>(elements, i));
    } else {
      std::copy_n(elements, out.size_bytes(), std::as_writable_bytes(out).begin());
    }
  });
}

void narrow(std::span<const float> values, DType dtype, std::byte* out) noexcept {
  vectorised([=] {
    if (dtype == DType::float16) {
      for (std::size_t i = 0; i != values.size(); ++i) set_element(out, i, to_float16(values[i]));
    } else if (dtype == DType::bfloat16) {
      for (std::size_t i = 0; i != values.size(); ++i) set_element(out, i, to_bfloat16(values[i]));
    } else {
      std::ranges::copy(std::as_bytes(values), out);
    }
  });
}

}  // namespace tensorcall::training
