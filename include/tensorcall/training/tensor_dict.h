// What the training blocks take as a model or a data set.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <tensorcall/tensor.h>
#include <tensorcall/value.h>

namespace tensorcall::detail {
class Accelerator;
}

namespace tensorcall::training {

// Says that a tensor is part of a larger one.
struct Slice {
  // The index of its first element in the whole tensor.
  Shape offset;
  Shape full_shape;

  bool operator==(const Slice&) const = default;
};

// CPU tensors in a fixed order, such as a state dict. In a plain list, all names are empty.
struct TensorDict {
  std::vector<std::pair<std::string, Tensor>> tensors;
  // Anything small that should stay with them.
  Value metadata;
  // For a ModelSync: the tensors that are parts of larger ones, by name.
  std::map<std::string, Slice> slices;
  std::shared_ptr<detail::Accelerator> accelerator;
};

}  // namespace tensorcall::training
