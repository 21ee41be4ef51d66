// Rebuilds a dense tensor from the arguments that data.pkl gives for it, in messages and in files.
#pragma once

#include <cstdint>
#include <span>

#include "serde/pickle/stack.h"

namespace tensorcall::serde {

struct DenseArguments {
  Buffer storage;
  DType dtype{};
  // In elements.
  std::int64_t offset = 0;
  Shape shape;
  Shape strides;
  // Any of kRequiresGrad and kConjugate.
  std::uint8_t traits = 0;
  // A Value has no such trait, so the caller must negate the storage or refuse the tensor.
  bool is_negated = false;
};

// These throw SerializationError, TypeError or UsageError.

void expect_torch(bool as_pytorch_writes_it);
// For any version of _rebuild_tensor, and for the integers of _rebuild_qtensor. Takes the storage.
DenseArguments read_dense_arguments(Symbol::Name function, std::span<Slot> arguments);
Value rebuild_dense(DenseArguments&& arguments, std::uint8_t more_traits);

}  // namespace tensorcall::serde
