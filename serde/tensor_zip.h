// The body of a message in tensor zip mode: the archive that torch.save would write, as one buffer.
#pragma once

#include <tensorcall/buffer.h>
#include <tensorcall/frame.h>
#include <tensorcall/limits.h>
#include <tensorcall/value.h>

namespace tensorcall::serde {

// Appends parts that refer to the tensors' memory. The value must have passed `check_mode`.
void encode_tensor_zip(const Value& value, bool checksums, Frame& frame);

// The tensors are slices of the archive. Throws SerializationError, or UsageError or TypeError for a tensor
// that is wrongly described.
Value decode_tensor_zip(const Buffer& archive, bool checksums, const Limits& limits);

}  // namespace tensorcall::serde
