// The running weighted mean of one tensor. One thread at a time.
//
// Each addition moves the mean towards the new elements. Unlike a sum that is divided at the end, that cannot
// overflow, and leaves equal elements as they are: a frozen tensor must not change by a bit, or it would
// travel.
#pragma once

#include <cstddef>

#include <tensorcall/training/average.h>

#include "training/layout.h"

namespace tensorcall::training {

class Mean {
 public:
  // Throws UsageError for a dtype that has no arithmetic.
  Mean(const Form& form, std::size_t index, Integers integers);

  // The elements are row-major, and of the form's dtype or, if that fits one, float32. The weight is
  // positive.
  void add(const std::byte* elements, DType dtype, double weight) noexcept;
  double weight() const noexcept { return weight_; }
  // In the form's dtype.
  void write(std::byte* out) const noexcept;

 private:
  template <class T>
  T* values() const noexcept {
    return reinterpret_cast<T*>(values_.data());
  }

  // Complex numbers count as pairs of real ones.
  DType dtype_;
  std::size_t count_;
  Integers integers_;
  Buffer values_;
  double weight_ = 0;
};

// Throws UsageError unless it is finite and not negative.
void require_weight(double weight);

}  // namespace tensorcall::training
