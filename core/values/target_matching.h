// Pairs the tensors of a result with the caller's own, which they are to be stored in. It reads no elements,
// and keeps no state.
#pragma once

#include <cstdint>
#include <vector>

#include <tensorcall/detail/value_access.h>

namespace tensorcall::core {

struct TargetMatch {
  const detail::TensorBody& target_body() const noexcept { return detail::ValueAccess::tensor(*target); }
  const detail::TensorBody& source_body() const noexcept { return detail::ValueAccess::tensor(*source); }
  // Whether the source's bytes are those that the target needs, in that order.
  bool has_same_layout() const noexcept;

  const Value* target;
  const Value* source;
  // Tied tensors that have tied targets make one match. This counts those that the result reaches in just one
  // way.
  std::uint32_t sole_uses = 0;
  // The target shares memory with that of another match.
  bool overlaps = false;
};

struct MatchedTargets {
  // They point into the two values. Tensors without elements have none.
  std::vector<TargetMatch> matches;
  // With the targets in the place of its own tensors.
  Value result;
};

// Null, or else the end of a sentence that says why the tensor cannot be a target.
const char* why_no_target(const detail::TensorBody& tensor) noexcept;

// Throws SerializationError unless the result has the targets' keys, lengths, shapes and dtypes.
MatchedTargets match_targets(const Value& targets, const Value& result);

}  // namespace tensorcall::core
