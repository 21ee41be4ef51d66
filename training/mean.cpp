#include "training/mean.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "training/floats.h"
#include "training/service.h"
#include "training/vectorised.h"

namespace tensorcall::training {
namespace {

// It has 64 bits of precision, or more, so it holds every integer.
using Wide = long double;
// Half precision is widened this many elements at a time, which stay in the first cache.
constexpr std::size_t kWidenedAtOnce = 2048;

template <class Real>
Real moved_towards(Real mean, Real value, Real share) noexcept {
  const Real gap = mean - value;
  // Attention masks hold infinities, which have no difference.
  return std::abs(gap) <= std::numeric_limits<Real>::max() ? mean - share * gap
                                                           : (1 - share) * mean + share * value;
}

template <class Real>
void move_all(Real* means, const std::byte* elements, std::size_t count, double share) noexcept {
  if (share == 1) {
    std::copy_n(elements, count * sizeof(Real), reinterpret_cast<std::byte*>(means));
    return;
  }
  vectorised([=] {
#pragma omp simd
    for (std::size_t i = 0; i < count; ++i)
      means[i] = moved_towards(means[i], element<Real>(elements, i), static_cast<Real>(share));
  });
}

// Calls `function` with a zero of that type, and returns false if it is no integer.
template <class F>
bool with_integer(DType dtype, F function) {
  const auto one_of = [&](auto... zeros) {
    return ((dtype_of<decltype(zeros)> == dtype && (function(zeros), true)) || ...);
  };
  if (dtype == DType::boolean) dtype = DType::uint8;
  return one_of(std::uint8_t(), std::int8_t(), std::uint16_t(), std::int16_t(), std::uint32_t(),
                std::int32_t(), std::uint64_t(), std::int64_t());
}

DType real_part(DType dtype) noexcept {
  using enum DType;
  return dtype == complex32 ? float16 : dtype == complex64 ? float32 : dtype == complex128 ? float64 : dtype;
}

}  // namespace

void require_weight(double weight) {
  if (!std::isfinite(weight) || weight < 0)
    misuse("a weight must be finite and not negative, and this is {}", weight);
}

Mean::Mean(const Form& form, std::size_t index, Integers integers)
    : dtype_(real_part(form.dtype)), count_(form.nbytes() / element_size(dtype_)), integers_(integers) {
  const bool is_integer = with_integer(dtype_, [](auto /*zero*/) {});
  if (!is_integer && !fits_float32(dtype_) && dtype_ != DType::float64)
    misuse("{} is {}, which cannot be averaged: convert it", form.title(index), to_string(form.dtype));
  const std::size_t size = fits_float32(dtype_)                       ? sizeof(float)
                           : is_integer && integers == Integers::mean ? sizeof(Wide)
                                                                      : element_size(dtype_);
  values_ = Buffer::allocate(count_ * size);
}

void Mean::add(const std::byte* elements, DType dtype, double weight) noexcept {
  const bool is_first = weight_ == 0;
  weight_ += weight;
  const double share = weight / weight_;
  dtype = real_part(dtype);
  if (dtype == DType::float32) return move_all(values<float>(), elements, count_, share);
  if (dtype == DType::float64) return move_all(values<double>(), elements, count_, share);
  if (fits_float32(dtype)) {
    std::array<float, kWidenedAtOnce> wide;
    for (std::size_t done = 0; done < count_; done += wide.size()) {
      const std::span<float> some(wide.data(), std::min(wide.size(), count_ - done));
      widen(elements + done * element_size(dtype), dtype, some);
      move_all(values<float>() + done, std::as_bytes(some).data(), some.size(), share);
    }
    return;
  }
  with_integer(dtype, [&]<class T>(T /*zero*/) {
    for (std::size_t i = 0; i != count_; ++i) {
      const T value = element<T>(elements, i);
      if (integers_ == Integers::max) {
        values<T>()[i] = is_first ? value : std::max(values<T>()[i], value);
      } else {
        values<Wide>()[i] = is_first ? value : moved_towards<Wide>(values<Wide>()[i], value, share);
      }
    }
  });
}

void Mean::write(std::byte* out) const noexcept {
  if (fits_float32(dtype_)) return narrow({values<float>(), count_}, dtype_, out);
  if (dtype_ == DType::float64 || integers_ == Integers::max) {
    std::ranges::copy(values_.bytes(), out);
    return;
  }
  with_integer(dtype_, [&]<class T>(T /*zero*/) {
    for (std::size_t i = 0; i != count_; ++i)
      set_element(out, i, static_cast<T>(std::rint(values<Wide>()[i])));
  });
}

}  // namespace tensorcall::training
