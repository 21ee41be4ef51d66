#include "training/layout.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <unordered_map>

#include <fmt/format.h>

#include "training/service.h"

namespace tensorcall::training {
namespace {

Form form_of(const TensorDict& model, std::size_t index) {
  const auto& [name, tensor] = model.tensors[index];
  Form form{name, tensor.dtype(), tensor.shape()};
  if (!tensor.device().is_cpu()) misuse("{} must be on the CPU", form.title(index));
  return form;
}

std::string in_words(const Form& form, std::size_t index) {
  return fmt::format("{}, {} of shape ({})", form.title(index), to_string(form.dtype),
                     fmt::join(form.shape, ", "));
}

}  // namespace

std::int64_t Form::numel() const noexcept {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
}

std::string Form::title(std::size_t index) const {
  return name.empty() ? fmt::format("tensor {}", index) : fmt::format("'{}'", name);
}

Layout layout_of(const TensorDict& model) {
  Layout layout;
  std::unordered_map<const void*, std::size_t> first_at;
  for (std::size_t i = 0; i != model.tensors.size(); ++i) {
    Form& form = layout.emplace_back(form_of(model, i));
    const Tensor& tensor = model.tensors[i].second;
    if (tensor.numel() == 0) continue;
    const std::size_t first = first_at.try_emplace(tensor.data(), i).first->second;
    const Tensor& other = model.tensors[first].second;
    if (first != i && other.dtype() == form.dtype && other.shape() == form.shape &&
        other.strides() == tensor.strides()) {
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
      misuse("this has {}, where {} has {}", in_words(form, i), of_what, in_words(layout[i], i));
  }
  if (layout.size() != model.tensors.size())
    misuse("this has {} tensors, and {} has {}", model.tensors.size(), of_what, layout.size());
}

Tensor dense_on_host(const Tensor& tensor, std::string_view what) {
  if (!tensor.device().is_cpu()) misuse("{} must be on the CPU", what);
  return tensor.is_contiguous() ? tensor : tensor.clone();
}

}  // namespace tensorcall::training
