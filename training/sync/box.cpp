#include "training/sync/box.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>

#include "training/sync/digest.h"

namespace tensorcall::training {

Box Box::of(const Shape& shape) {
  Box box{shape, shape};
  std::ranges::fill(box.start, 0);
  return box;
}

Box Box::of_slice(const Form& form) {
  return form.slice ? Box{form.slice->offset, form.shape} : of(form.shape);
}

std::int64_t Box::numel() const noexcept {
  return std::accumulate(extent.begin(), extent.end(), std::int64_t{1}, std::multiplies());
}

bool Box::lies_within(const Shape& shape) const noexcept {
  if (start.size() != shape.size() || extent.size() != shape.size()) return false;
  for (std::size_t axis = 0; axis != shape.size(); ++axis) {
    if (start[axis] < 0 || extent[axis] < 0 || start[axis] > shape[axis] - extent[axis]) return false;
  }
  return true;
}

Box Box::relative_to(const Shape& origin) const {
  Box box = *this;
  for (std::size_t axis = 0; axis != start.size(); ++axis) box.start[axis] -= origin[axis];
  return box;
}

Box Box::placed_at(const Shape& origin) const {
  Box box = *this;
  for (std::size_t axis = 0; axis != start.size(); ++axis) box.start[axis] += origin[axis];
  return box;
}

bool Box::operator<(const Box& other) const noexcept {
  return start != other.start ? std::ranges::lexicographical_compare(start, other.start)
                              : std::ranges::lexicographical_compare(extent, other.extent);
}

std::optional<Box> intersect(const Box& a, const Box& b) {
  Box both;
  for (std::size_t axis = 0; axis != a.start.size(); ++axis) {
    const std::int64_t start = std::max(a.start[axis], b.start[axis]);
    const std::int64_t end = std::min(a.start[axis] + a.extent[axis], b.start[axis] + b.extent[axis]);
    if (start >= end) return std::nullopt;
    both.start.push_back(start);
    both.extent.push_back(end - start);
  }
  return both;
}

Chunks::Chunks(const Form& form, std::size_t most_bytes) noexcept : shape_(form.shape) {
  std::size_t row = form.nbytes();
  if (row == 0) size_ = 0;
  if (row == 0 || shape_.empty()) return;
  for (; (row /= shape_[axis_]) > most_bytes; ++axis_) size_ *= shape_[axis_];
  std::size_t rows = most_bytes / row;
  // An accelerator can take neighbours as one if they end where a digest's stripes do.
  const std::size_t aligned = kStripe / std::gcd(kStripe, row);
  if (rows >= aligned && std::cmp_less(rows, shape_[axis_])) rows -= rows % aligned;
  step_ = static_cast<std::int64_t>(rows);
  size_ *= (shape_[axis_] + step_ - 1) / step_;
}

Box Chunks::operator[](std::size_t index) const {
  Box box = Box::of(shape_);
  if (size_ == 1) return box;
  auto rest = static_cast<std::int64_t>(index);
  for (std::size_t axis = axis_ + 1; axis-- != 0;) {
    const std::int64_t step = axis == axis_ ? step_ : 1;
    const std::int64_t count = (shape_[axis] + step - 1) / step;
    box.start[axis] = rest % count * step;
    box.extent[axis] = std::min(step, shape_[axis] - box.start[axis]);
    rest /= count;
  }
  return box;
}

Shape row_major_strides(const Shape& shape) {
  Shape strides = shape;
  std::int64_t stride = 1;
  for (std::size_t axis = shape.size(); axis-- != 0; stride *= shape[axis]) strides[axis] = stride;
  return strides;
}

std::span<std::byte> run_of(const Tensor& tensor, const Box& box) {
  std::int64_t run = 1;
  std::int64_t offset = 0;
  for (std::size_t axis = box.extent.size(); axis-- != 0; run *= box.extent[axis]) {
    if (box.extent[axis] != 1 && tensor.strides()[axis] != run) return {};
    offset += box.start[axis] * tensor.strides()[axis];
  }
  const auto size = static_cast<std::int64_t>(element_size(tensor.dtype()));
  return {static_cast<std::byte*>(tensor.data()) + offset * size, static_cast<std::size_t>(run * size)};
}

void locate(std::span<detail::Accelerator::Run> runs, const TensorDict& model) {
  for (auto& run : runs) run.elements = run_of(model.tensors[run.tensor].second, {run.start, run.extent});
}

void gather(const Tensor& tensor, const Box& box, std::byte* out) {
  const auto* const data = static_cast<const std::byte*>(tensor.data());
  for_each_run(box, tensor.strides(), element_size(tensor.dtype()),
               [&](std::int64_t offset, std::size_t size) {
                 std::memcpy(out, data + offset, size);
                 out += size;
               });
}

void scatter(const std::byte* elements, const Tensor& tensor, const Box& box) {
  auto* const data = static_cast<std::byte*>(tensor.data());
  for_each_run(box, tensor.strides(), element_size(tensor.dtype()),
               [&](std::int64_t offset, std::size_t size) {
                 std::memcpy(data + offset, elements, size);
                 elements += size;
               });
}

}  // namespace tensorcall::training
