// Stands in for a transport, and makes the values and raw messages that the codec tests share.
#pragma once

#include <cstddef>
#include <ostream>
#include <string>
#include <string_view>
#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <tensorcall/convert.h>

#include "serde/codec.h"

namespace tensorcall {

void PrintTo(const Value& value, std::ostream* out);

namespace serde::test {

using Arguments = std::vector<Value>;

// With its preamble written.
Frame encoded(const Arguments& values, const EncodeOptions& options = {});
// What arrives: a copy, with parts that continue one another joined.
Frame delivered(const Frame& sent);
Arguments decoded(Frame frame, const Limits& limits = {});

inline Arguments round_trip(const Arguments& values, const EncodeOptions& options = {}) {
  return decoded(delivered(encoded(values, options)));
}

// A received frame with any body.
Frame frame_of(Mode mode, std::string_view head, const std::vector<Buffer>& parts = {});
// The head after the preamble.
std::string stream_of(const Frame& frame);
// A copy of the tensor zip of a value.
// The pieces of the whole archive, in order, of a frame as it arrives.
std::vector<Buffer> whole_archive(const Frame& frame);
std::string archive_of(const Value& value, bool checksums = false);

inline Arguments unpickled(std::string_view stream, const Limits& limits = {}) {
  return decoded(frame_of(Mode::pickle, stream), limits);
}
inline Value unzipped(std::string_view archive, const Limits& limits = {}) {
  return decoded(frame_of(Mode::tensor_zip, "", {Bytes(archive).buffer()}), limits).at(0);
}

// Its bytes count up from `first`, modulo 251.
Tensor counting(const Shape& shape, DType dtype = DType::float32, std::size_t first = 0);
std::string repeated(std::string_view text, std::size_t times);

// Matches a function that throws a SerializationError with these words in it.
inline auto refuses(const std::string& words) {
  return testing::ThrowsMessage<SerializationError>(testing::HasSubstr(words));
}

}  // namespace serde::test
}  // namespace tensorcall
