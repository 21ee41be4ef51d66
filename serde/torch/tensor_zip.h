// The body of a message in tensor zip mode: the archive that torch.save would write. Its large
// tensors travel as buffers of their own, so that the receiver can keep one without the others.
#pragma once

#include <span>

#include <tensorcall/frame.h>
#include <tensorcall/limits.h>
#include <tensorcall/value.h>

#include "serde/size_limits.h"

namespace tensorcall::serde {

// Appends parts that refer to the tensors' memory. The value must have passed `check_mode`.
void encode_tensor_zip(const Value& value, bool checksums, Frame& frame,
                       const SizeLimits* size_limits = nullptr);

// No tensor refers to the archive itself. Throws SerializationError, or UsageError or
// TypeError for a tensor that is wrongly described.
Value decode_tensor_zip(std::span<const std::byte> archive, std::span<const Frame::Part> apart,
                        bool checksums, const Limits& limits);

}  // namespace tensorcall::serde
