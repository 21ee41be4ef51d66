// What the fuzz targets share. Each defines `seeds` and `test_one`, and support.cpp hands them to libFuzzer.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <tensorcall/frame.h>
#include <tensorcall/limits.h>
#include <tensorcall/value.h>

#include "serde/bytes/byte_io.h"
#include "serde/codec.h"

namespace tensorcall::fuzz {

using serde::ByteSpan;
using serde::Cursor;

// Valid inputs to start from, made by the library's own encoders.
std::vector<std::string> seeds();
// An exception that leaves it is a finding.
void test_one(ByteSpan input);

// Small, so that inputs reach them, and so that none may rightly take long or need much memory.
inline constexpr Limits kLimits{.max_message_bytes = 1 << 20,
                                .max_metadata_bytes = 64 << 10,
                                .max_tensors = 64,
                                .max_values = 4096,
                                .max_depth = 32};

// Ends the run with a finding unless the promise holds.
void require(bool holds, const char* promise);

// Unlike Buffer::allocate, these leave no slack at the end in which an overrun could hide.
Buffer exact_buffer(std::size_t size);
Buffer exact_copy(ByteSpan bytes);

void require_readable(ByteSpan bytes);
// All that the values refer to is readable, and they survive being encoded and decoded again.
void require_sound(std::span<const Value> values);

// Between them, the messages have every kind of value and of tensor.
std::vector<std::vector<Value>> sample_messages();
Tensor sample_tensor(const Shape& shape, DType dtype = DType::float32);
// With its preamble written.
Frame encoded(std::span<const Value> values, const serde::EncodeOptions& options = {});
// What a transport would deliver.
Frame delivered(const Frame& sent);

// The fields as they lie in memory.
template <class... Fields>
std::string packed(Fields... fields) {
  return (std::string(serde::chars_of(std::as_bytes(std::span(&fields, 1)))) + ...);
}

}  // namespace tensorcall::fuzz
