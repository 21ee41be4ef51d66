// The body of a message in pickle mode: a stream in the frame's head, with tensors and large byte strings out
// of band as its parts.
#pragma once

#include <span>

#include <tensorcall/frame.h>
#include <tensorcall/limits.h>
#include <tensorcall/value.h>

#include "serde/byte_io.h"

namespace tensorcall::serde {

// Appends to the frame.
void encode_pickle(std::span<const Value> values, Frame& frame);

// The values take over the frame's parts.
void decode_pickle(ByteSpan stream, Frame& frame, const Limits& limits, detail::Values& values);

}  // namespace tensorcall::serde
