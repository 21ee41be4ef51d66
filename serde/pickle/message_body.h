// The body of a message in pickle mode: a stream in the frame's head, with tensors and large byte strings out
// of band as its parts.
#pragma once

#include <span>
#include <vector>

#include <tensorcall/frame.h>
#include <tensorcall/limits.h>
#include <tensorcall/value.h>

#include "serde/bytes/byte_io.h"
#include "serde/size_limits.h"

namespace tensorcall::serde {

// Appends to the frame, and to the references unless that is null.
void encode_pickle(std::span<const Value> values, Frame& frame, std::vector<Value>* references = nullptr,
                   const SizeLimits* size_limits = nullptr);

// The values take over the frame's parts.
void decode_pickle(ByteSpan stream, Frame& frame, const Limits& limits, detail::Values& values,
                   std::span<const Value> references = {});

}  // namespace tensorcall::serde
