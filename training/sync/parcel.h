// The blocks that one call brings. On the wire, small ones share a buffer, so that a model's cost follows its
// bytes and not its number of tensors.
#pragma once

#include <utility>
#include <vector>

#include "training/sync/encodings.h"

namespace tensorcall::training {

using Parcel = std::vector<EncodedBlock>;
// A record for each block, and the buffers in which those follow each other.
using PackedParcel = std::pair<Bytes, std::vector<Bytes>>;

PackedParcel pack_parcel(const Parcel& parcel);
// Throws SerializationError.
Parcel unpack_parcel(const PackedParcel& packed);

}  // namespace tensorcall::training
