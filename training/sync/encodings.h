// The ways in which a tensor travels, given the one that both sides hold. docs/wire-format.md has the bytes.
// They keep no state.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include <tensorcall/training/model_sync.h>

#include "training/layout.h"

namespace tensorcall::training {

enum class Encoding : std::uint8_t { plain = 0, sparse = 1, delta = 2, bfloat16 = 3, int8 = 4, top_k = 5 };

struct EncodedBlock {
  Encoding encoding = Encoding::plain;
  Bytes bytes;
};

constexpr bool is_lossy(Encoding encoding) noexcept { return encoding > Encoding::delta; }

// Nothing if it would be no smaller than `changed`.
std::optional<EncodedBlock> encode_delta(DType dtype, const Bytes& base, const Bytes& changed);

// Nothing if that, or if the tensor should not be rounded. For top-k, `unsent` is added to the difference if
// it is not empty, and receives what is left out of it.
std::optional<EncodedBlock> encode_lossy(const Form& form, const Bytes& base, const Bytes& changed,
                                         const SyncOptions& options, std::vector<float>& unsent);

// For any but a sparse delta. Returns the elements, which after a lossy encoding are float32. Throws
// SerializationError.
Bytes decode(const Form& form, const Bytes& base, const EncodedBlock& encoded);

}  // namespace tensorcall::training
