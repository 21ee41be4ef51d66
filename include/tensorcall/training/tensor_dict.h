// What the training blocks take as a model or a data set.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include <tensorcall/tensor.h>
#include <tensorcall/value.h>

namespace tensorcall::training {

// CPU tensors in a fixed order, such as a state dict. In a plain list, all names are empty.
struct TensorDict {
  std::vector<std::pair<std::string, Tensor>> tensors;
  // Anything small that should stay with them.
  Value metadata;
};

}  // namespace tensorcall::training
