#include "training/layout.h"

#include <algorithm>
#include <functional>
#include <memory_resource>
#include <numeric>
#include <unordered_map>
#include <unordered_set>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "training/service.h"

namespace tensorcall::training {
namespace {

bool lies_within(const Shape& shape, const Slice& slice) noexcept {
  if (slice.offset.size() != shape.size() || slice.full_shape.size() != shape.size()) return false;
  for (std::size_t axis = 0; axis != shape.size(); ++axis) {
    if (slice.offset[axis] < 0 || slice.full_shape[axis] < shape[axis] ||
        slice.offset[axis] > slice.full_shape[axis] - shape[axis]) {
      return false;
    }
  }
  return true;
}

Form form_of(const TensorDict& model, std::size_t index) {
  const auto& [name, tensor] = model.tensors[index];
  Form form{name, tensor.dtype(), tensor.shape()};
  if (!tensor.device().is_cpu() && !model.accelerator) misuse("{} must be on the CPU", form.title(index));
  if (const auto found = model.slices.find(name); found != model.slices.end()) {
    const Slice& slice = found->second;
    if (!lies_within(form.shape, slice))
      misuse("{} is a slice of shape ({}) at ({}), which does not lie within the full shape ({})",
             form.title(index), fmt::join(form.shape, ", "), fmt::join(slice.offset, ", "),
             fmt::join(slice.full_shape, ", "));
    if (slice.full_shape != form.shape) form.slice = slice;
  }
  return form;
}

}  // namespace

std::int64_t Form::numel() const noexcept {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
}

std::string Form::title(std::size_t index) const {
  return name.empty() ? fmt::format("tensor {}", index) : fmt::format("'{}'", name);
}

std::string Form::in_words(std::size_t index) const {
  return fmt::format("{}, {} of shape ({})", title(index), to_string(dtype), fmt::join(full_shape(), ", "));
}

Layout layout_of(const TensorDict& model) {
  Layout layout;
  layout.reserve(model.tensors.size());
  std::pmr::monotonic_buffer_resource nodes;
  std::pmr::unordered_map<const void*, std::size_t> first_at(model.tensors.size(), &nodes);
  for (std::size_t i = 0; i != model.tensors.size(); ++i) {
    Form& form = layout.emplace_back(form_of(model, i));
    const Tensor& tensor = model.tensors[i].second;
    if (tensor.numel() == 0) continue;
    const std::size_t first = first_at.try_emplace(tensor.data(), i).first->second;
    const Tensor& other = model.tensors[first].second;
    if (first != i && other.dtype() == form.dtype && other.shape() == form.shape &&
        other.strides() == tensor.strides() && layout[first].slice == form.slice) {
      form.tied_to = first;
    }
  }
  return layout;
}

void require_layout(const TensorDict& model, const Layout& layout, std::string_view of_what) {
  for (std::size_t i = 0; i != std::min(layout.size(), model.tensors.size()); ++i) {
    Form form = form_of(model, i);
    form.tied_to = layout[i].tied_to;
    if (form != layout[i])
      misuse("this has {}, where {} has {}", form.in_words(i), of_what, layout[i].in_words(i));
  }
  if (layout.size() != model.tensors.size())
    misuse("this has {} tensors, and {} has {}", model.tensors.size(), of_what, layout.size());
}

void require_distinct_names(const Layout& layout) {
  std::unordered_set<std::string_view> names;
  for (const Form& form : layout) {
    if (!form.name.empty() && !names.insert(form.name).second) misuse("the model has '{}' twice", form.name);
  }
}

Tensor dense_on_host(const Tensor& tensor, std::string_view what) {
  if (!tensor.device().is_cpu()) misuse("{} must be on the CPU", what);
  return tensor.is_contiguous() ? tensor : tensor.clone();
}

}  // namespace tensorcall::training
