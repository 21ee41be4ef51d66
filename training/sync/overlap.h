// Whether a model can be written to in place.
#pragma once

#include <cstddef>
#include <optional>

#include "training/layout.h"

namespace tensorcall::training {

// A tensor that has a byte twice, or shares one with another to which it is not tied.
std::optional<std::size_t> find_overlap(const TensorDict& model, const Layout& layout);

}  // namespace tensorcall::training
