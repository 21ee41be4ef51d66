// The persistent id by which a pickle body refers to one of the frame's buffers or references.
// docs/serialization.md has the layout.
#pragma once

#include <cstddef>
#include <cstdint>

#include <tensorcall/frame.h>
#include <tensorcall/tensor.h>
#include <tensorcall/value.h>

#include "serde/bytes/byte_io.h"
#include "serde/pickle/opcodes.h"

namespace tensorcall::serde::descriptor {

// The flags come first. A reader refuses any that it does not know, so more can be added.
inline constexpr std::uint8_t kStrides = 1;
// Several descriptors name this buffer.
inline constexpr std::uint8_t kTied = 2;
inline constexpr std::uint8_t kBytes = 4;
inline constexpr std::uint8_t kBytearray = 8;
inline constexpr std::uint8_t kReference = kBytes | kBytearray;
// The bits from here on are the tensor's traits.
inline constexpr int kTraitsShift = 4;

constexpr std::size_t max_size(std::size_t rank) noexcept { return (3 + 2 * rank) * kMaxVarintBytes; }

// These return the end of what they wrote.
inline std::byte* write(std::byte* out, const detail::TensorBody& tensor, std::size_t buffer) noexcept {
  const bool permuted = tensor.layout == detail::Layout::permuted;
  out = write_varint(out, tensor.traits << kTraitsShift | (permuted ? kStrides : 0));
  out = write_varint(out, buffer);
  *out++ = static_cast<std::byte>(tensor.dtype);
  *out++ = static_cast<std::byte>(tensor.shape.size());
  for (const std::int64_t extent : tensor.shape) out = write_varint(out, extent);
  if (!permuted) return out;
  for (const std::int64_t stride : tensor.strides) out = write_varint(out, stride);
  return out;
}

inline std::byte* write(std::byte* out, const Value& bytes, std::size_t buffer) {
  out = write_varint(out, bytes.kind() == Value::Kind::bytes ? kBytes : kBytearray);
  out = write_varint(out, buffer);
  return write_varint(out, bytes.bytes().size());
}

// Stands for one of the references that the extension lists.
struct Listed {};

inline std::byte* write(std::byte* out, Listed /*reference*/, std::size_t index) noexcept {
  return write_varint(write_varint(out, kReference), index);
}

// Returns what it describes. A tensor or bytes take their buffer out of the frame unless it is tied.
// Throws SerializationError, or UsageError for an impossible shape.
Value read(ByteSpan descriptor, Frame& frame, std::span<const Value> references);
// For a tensor's descriptor that is followed by its elements, and names no buffer. Throws as `read` does.
Value read_with_elements(ByteSpan descriptor);

// The descriptor must not be empty.
inline bool is_of_tensor(ByteSpan descriptor) noexcept {
  return (std::to_integer<std::uint8_t>(descriptor[0]) & (kBytes | kBytearray)) == 0;
}

}  // namespace tensorcall::serde::descriptor
