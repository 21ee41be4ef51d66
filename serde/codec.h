// Values to frames and back. A message holds a sequence of values: a call's arguments, or at most one result.
// Keeps no state, so any thread may call it.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include <tensorcall/frame.h>
#include <tensorcall/limits.h>
#include <tensorcall/mode.h>
#include <tensorcall/value.h>

#include "serde/preamble.h"
#include "serde/size_limits.h"

namespace tensorcall::serde {

struct EncodeOptions {
  // Unset means the mode that suits the values.
  std::optional<Mode> mode;
  bool checksums = false;
  // Gets the references among the values, to which the body refers by index. Without it they are refused.
  std::vector<Value>* references = nullptr;
  // Without it, a message may be as large as memory allows.
  const SizeLimits* size_limits = nullptr;
};

// Fills an empty frame, leaving room for the preamble, and sets the preamble's mode, flags and lengths. The
// parts refer to the values' own memory, of which the smallest pieces are copied. Throws SerializationError.
void encode(std::span<const Value> values, const EncodeOptions& options, Preamble& preamble, Frame& frame);

// Appends a received frame's values, which take over its parts. `preamble` comes from `read_preamble`.
// Throws SerializationError, or DeviceError.
void decode(const Preamble& preamble, Frame& frame, const Limits& limits, detail::Values& values,
            std::span<const Value> references = {});

// Like `decode`, for a pickle of which only the head has arrived, and whose parts are stand-ins of the right
// sizes. So it verifies no checksum.
void decode_head(Preamble preamble, Frame& frame, const Limits& limits, detail::Values& values);

}  // namespace tensorcall::serde
