// Rectangular parts of a tensor, and the chunks in which a published tensor is kept and sent.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include <tensorcall/detail/accelerator.h>

#include "training/layout.h"

namespace tensorcall::training {

struct Box {
  static Box of(const Shape& shape);
  // Where the tensor lies in the one of which it is a slice.
  static Box of_slice(const Form& form);

  std::int64_t numel() const noexcept;
  bool lies_within(const Shape& shape) const noexcept;
  // The same elements, in coordinates whose origin is at `origin`.
  Box relative_to(const Shape& origin) const;
  // The reverse.
  Box placed_at(const Shape& origin) const;
  bool operator==(const Box&) const = default;
  bool operator<(const Box& other) const noexcept;

  Shape start;
  Shape extent;
};

// Nothing if they share no element.
std::optional<Box> intersect(const Box& a, const Box& b);

// Cuts a tensor into boxes that follow each other in row-major order.
class Chunks {
 public:
  // Two of this size fit in a core's cache, so a chunk is compared, patched and hashed in one trip to memory.
  static constexpr std::size_t kMostBytes = 256 << 10;

  // The form must outlive this.
  explicit Chunks(const Form& form, std::size_t most_bytes = kMostBytes) noexcept;

  std::size_t size() const noexcept { return size_; }
  Box operator[](std::size_t index) const;

 private:
  const Shape& shape_;
  // A chunk has `step_` indices of this axis, one of each axis before it, and all of those after it.
  std::size_t axis_ = 0;
  std::int64_t step_ = 1;
  std::size_t size_ = 1;
};

Shape row_major_strides(const Shape& shape);

// Calls `visit(offset, size)` for each run of adjacent bytes in the box, in row-major order.
template <class Visit>
void for_each_run(const Box& box, const Shape& strides, std::size_t element_size, Visit visit) {
  if (box.numel() == 0) return;
  std::size_t outer = box.extent.size();
  std::int64_t run = 1;
  while (outer != 0 && (box.extent[outer - 1] == 1 || strides[outer - 1] == run)) run *= box.extent[--outer];
  std::int64_t offset = 0;
  for (std::size_t axis = 0; axis != strides.size(); ++axis) offset += box.start[axis] * strides[axis];
  Shape index;
  for (std::size_t axis = 0; axis != outer; ++axis) index.push_back(0);
  while (true) {
    visit(offset * static_cast<std::int64_t>(element_size), run * element_size);
    std::size_t axis = outer;
    for (; axis != 0 && ++index[axis - 1] == box.extent[axis - 1]; --axis) {
      offset -= (box.extent[axis - 1] - 1) * strides[axis - 1];
      index[axis - 1] = 0;
    }
    if (axis == 0) return;
    offset += strides[axis - 1];
  }
}

// Empty unless the box is a single run.
std::span<std::byte> run_of(const Tensor& tensor, const Box& box);
// Sets the `elements` of each.
void locate(std::span<detail::Accelerator::Run> runs, const TensorDict& model);
// These two are for a tensor in host memory.
void gather(const Tensor& tensor, const Box& box, std::byte* out);
void scatter(const std::byte* elements, const Tensor& tensor, const Box& box);

}  // namespace tensorcall::training
