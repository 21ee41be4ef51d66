#include "training/sync/overlap.h"

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "training/sync/box.h"

namespace tensorcall::training {
namespace {

// From a tensor's lowest byte to the end of its highest.
struct Addresses {
  std::uintptr_t start;
  std::uintptr_t end;
  std::size_t tensor;
};

// The same bytes from the lowest on, with the longest strides first. A transposed tensor is then one run.
struct Axes {
  explicit Axes(const Tensor& tensor) {
    std::vector<std::pair<std::int64_t, std::int64_t>> axes;
    for (std::size_t axis = 0; axis != tensor.shape().size(); ++axis)
      axes.emplace_back(std::abs(tensor.strides()[axis]), tensor.shape()[axis]);
    std::ranges::sort(axes, std::greater());
    for (const auto& [stride, extent] : axes) {
      strides.push_back(stride);
      shape.push_back(extent);
    }
  }

  // If so, no element comes twice.
  bool are_nested() const noexcept {
    std::int64_t reach = 1;
    for (std::size_t axis = shape.size(); axis-- != 0; reach += (shape[axis] - 1) * strides[axis]) {
      if (shape[axis] > 1 && strides[axis] < reach) return false;
    }
    return true;
  }

  Shape strides;
  Shape shape;
};

// For tensors whose addresses interleave, as the halves of a fused weight may. It marks a bit for each byte.
std::optional<std::size_t> find_shared_byte(const TensorDict& model, std::span<const Addresses> cluster,
                                            std::uintptr_t end) {
  std::vector<std::uint64_t> marks((end - cluster[0].start) / 64 + 1);
  for (const Addresses& each : cluster) {
    const Tensor& tensor = model.tensors[each.tensor].second;
    const Axes axes(tensor);
    std::uint64_t twice = 0;
    const auto mark = [&](std::int64_t offset, std::size_t size) {
      for (std::size_t at = each.start - cluster[0].start + offset; size != 0;) {
        const std::size_t count = std::min(size, 64 - at % 64);
        const std::uint64_t bits = ~std::uint64_t{0} >> (64 - count) << at % 64;
        twice |= std::exchange(marks[at / 64], marks[at / 64] | bits) & bits;
        at += count;
        size -= count;
      }
    };
    for_each_run(Box::of(axes.shape), axes.strides, element_size(tensor.dtype()), mark);
    if (twice != 0) return each.tensor;
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::size_t> find_overlap(const TensorDict& model, const Layout& layout) {
  std::vector<Addresses> all;
  all.reserve(layout.size());
  for (std::size_t i = 0; i != layout.size(); ++i) {
    const Tensor& tensor = model.tensors[i].second;
    if (layout[i].tied_to || tensor.numel() == 0) continue;
    if (!tensor.is_contiguous() && !Axes(tensor).are_nested()) return i;
    const auto start = reinterpret_cast<std::uintptr_t>(tensor.buffer().data());
    all.push_back({start, start + tensor.buffer().size(), i});
  }
  std::ranges::sort(all, {}, &Addresses::start);
  for (auto first = all.begin(), next = first; first != all.end(); first = next) {
    std::uintptr_t end = first->end;
    for (++next; next != all.end() && next->start < end; ++next) end = std::max(end, next->end);
    if (next - first == 1) continue;
    if (const std::optional<std::size_t> found = find_shared_byte(model, std::span(first, next), end))
      return found;
  }
  return std::nullopt;
}

}  // namespace tensorcall::training
