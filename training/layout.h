// What a model's tensors are, apart from their elements.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <tensorcall/training/tensor_dict.h>

namespace tensorcall::training {

struct Form {
  std::int64_t numel() const noexcept;
  std::size_t nbytes() const noexcept { return numel() * element_size(dtype); }
  // Such as "'fc.weight'", or "tensor 3" in a list.
  std::string title(std::size_t index) const;
  // Such as "'fc.weight', float32 of shape (3, 4)", with the full shape of a shard.
  std::string in_words(std::size_t index) const;
  const Shape& full_shape() const noexcept { return slice ? slice->full_shape : shape; }
  bool operator==(const Form&) const = default;

  std::string name;
  DType dtype = DType::float32;
  Shape shape;
  // The earlier tensor that this one is, as tied embeddings are.
  std::optional<std::size_t> tied_to;
  std::optional<Slice> slice;
};

using Layout = std::vector<Form>;

// These throw UsageError, also for a tensor that is out of reach.
Layout layout_of(const TensorDict& model);
// Ties do not count.
void require_layout(const TensorDict& model, const Layout& layout, std::string_view of_what);
void require_distinct_names(const Layout& layout);
// The tensor itself, if it is row-major.
Tensor dense_on_host(const Tensor& tensor, std::string_view what);

// New tensors, tied as the layout says. `fill(index, memory)` writes the elements of each that is not tied.
template <class Fill>
TensorDict make_tensors(const Layout& layout, Value metadata, Fill fill) {
  TensorDict model{{}, std::move(metadata)};
  model.tensors.reserve(layout.size());
  for (const Form& form : layout) {
    Tensor tensor =
        form.tied_to ? model.tensors[*form.tied_to].second : Tensor::empty(form.shape, form.dtype);
    if (!form.tied_to) fill(model.tensors.size(), static_cast<std::byte*>(tensor.data()));
    model.tensors.emplace_back(form.name, std::move(tensor));
  }
  return model;
}

}  // namespace tensorcall::training
