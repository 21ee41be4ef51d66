// The commonest message is one row-major tensor. Its pickle is a few fixed bytes around a descriptor, so it
// is written and read without setting up a pickler.
#pragma once

#include <cstdint>
#include <span>

#include <tensorcall/frame.h>
#include <tensorcall/limits.h>
#include <tensorcall/value.h>

#include "serde/bytes/byte_io.h"

namespace tensorcall::serde {

inline constexpr std::uint8_t kMessageProtocol = 5;

// Up to this size the elements follow the descriptor, in room that the head has anyway. The frame then has no
// buffer for the layers below to hold, copy and free.
inline constexpr std::size_t kMostBytesInHead = 48;

// Both return false, having changed nothing, for any other message. They are otherwise like `encode_pickle`
// and `decode_pickle`.
bool write_lone_tensor(std::span<const Value> values, Frame& frame);
bool read_lone_tensor(ByteSpan stream, Frame& frame, const Limits& limits, detail::Values& values);

}  // namespace tensorcall::serde
