// Visits the elements of a strided tensor in row-major order, a run of adjacent bytes at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include <tensorcall/detail/small_vector.h>
#include <tensorcall/tensor.h>

namespace tensorcall::core {

class Runs {
 public:
  struct Axis {
    std::int64_t extent;
    std::int64_t step;  // in bytes
  };

  // The tensor must have elements, and outlive this.
  explicit Runs(const detail::TensorBody& tensor);

  // Every run has this length.
  std::size_t run_bytes() const noexcept { return run_bytes_; }
  // From run to run, innermost first, with neighbours merged where they step as one. Never empty.
  std::span<const Axis> axes() const noexcept { return axes_; }

  // Calls `visit(const std::byte* run)`.
  template <class Visit>
  void for_each(Visit visit) const {
    const Axis inner = axes_[0];
    Shape index;
    for (std::size_t i = 0; i != axes_.size(); ++i) index.push_back(0);
    for (const std::byte* row = first_;;) {
      for (std::int64_t i = 0; i != inner.extent; ++i) visit(row + i * inner.step);
      std::size_t axis = 1;
      for (; axis != axes_.size() && ++index[axis] == axes_[axis].extent; ++axis) {
        row -= (axes_[axis].extent - 1) * axes_[axis].step;
        index[axis] = 0;
      }
      if (axis == axes_.size()) return;
      row += axes_[axis].step;
    }
  }

  // Copies the elements to `out`, one after another. Throws Error on an Interruption.
  void gather(std::byte* out) const;

 private:
  const std::byte* first_;
  std::size_t run_bytes_;
  detail::SmallVector<Axis, 6> axes_;
};

}  // namespace tensorcall::core
