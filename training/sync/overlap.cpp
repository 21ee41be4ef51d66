#include "training/sync/overlap.h"

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "training/sync/box.h"

namespace tensorcall::training {
namespace {

struct Addresses {
  std::uintptr_t start;
  std::uintptr_t end;
  std::size_t tensor;
};

// With its axes in the order of their strides, a transposed tensor is one run.
void add_runs(const Tensor& tensor, std::size_t index, std::vector<Addresses>& runs) {
  std::vector<std::pair<std::int64_t, std::int64_t>> axes;
  for (std::size_t axis = 0; axis != tensor.shape().size(); ++axis)
    axes.emplace_back(std::abs(tensor.strides()[axis]), tensor.shape()[axis]);
  std::ranges::sort(axes, std::greater());
  Shape strides;
  Shape shape;
  for (const auto& [stride, extent] : axes) {
    strides.push_back(stride);
    shape.push_back(stride == 0 ? std::min<std::int64_t>(extent, 2) : extent);
  }
  const auto first = reinterpret_cast<std::uintptr_t>(tensor.buffer().data());
  for_each_run(Box::of(shape), strides, element_size(tensor.dtype()),
               [&](std::int64_t offset, std::size_t size) {
                 runs.push_back({first + offset, first + offset + size, index});
               });
}

}  // namespace

std::optional<std::size_t> find_overlap(const TensorDict& model, const Layout& layout) {
  std::vector<Addresses> runs;
  runs.reserve(layout.size());
  for (std::size_t i = 0; i != layout.size(); ++i) {
    const Tensor& tensor = model.tensors[i].second;
    if (layout[i].tied_to || tensor.numel() == 0) continue;
    const auto start = reinterpret_cast<std::uintptr_t>(tensor.data());
    tensor.is_contiguous() ? runs.push_back({start, start + tensor.nbytes(), i}) : add_runs(tensor, i, runs);
  }
  std::ranges::sort(runs, {}, &Addresses::start);
  const auto found = std::ranges::adjacent_find(
      runs, [](const Addresses& a, const Addresses& b) { return a.end > b.start; });
  return found != runs.end() ? std::optional(found->tensor) : std::nullopt;
}

}  // namespace tensorcall::training
