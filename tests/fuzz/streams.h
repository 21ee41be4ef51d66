// For the targets that take frames off a stream of bytes.
#pragma once

#include <tensorcall/transport.h>

#include "tests/fuzz/support.h"
#include "transport/stream/frame_writer.h"

namespace tensorcall::fuzz {

inline Intake exact_intake() {
  return {kLimits, [](std::size_t size, Device) { return exact_buffer(size); }};
}

// What a connection writes for a small frame.
inline std::string streamed(Frame frame, std::span<const transport::Location> locations = {}) {
  struct Recorder final : transport::ByteStream {
    std::size_t read(std::span<const iovec> /*spans*/) override { return 0; }
    std::size_t write(std::span<const iovec> spans) override {
      for (const iovec& span : spans) bytes.append(static_cast<const char*>(span.iov_base), span.iov_len);
      return bytes.size();
    }

    std::string bytes;
  } recorder;
  transport::FrameWriter(recorder).send(frame, false, locations);
  return recorder.bytes;
}

// A frame that is dropped, and then one in two chunks with another between them. A connection does that only
// with frames that are too large for a seed.
inline std::string interleaved() {
  using Header = transport::ChunkHeader;
  const Value tensor = sample_tensor({2});
  const std::string whole = streamed(encoded({&tensor, 1}));
  const std::size_t body = sizeof(Header) + sizeof(std::uint64_t);
  const std::string open = packed(Header::Type::open) + whole.substr(1, body - 1);
  const auto data = [](const std::string& bytes) {
    return packed(Header{.type = Header::Type::data, .length = bytes.size()}) + bytes;
  };
  return open + packed(Header{.type = Header::Type::abort}) + open + data(whole.substr(body, 20)) + whole +
         data(whole.substr(body + 20));
}

}  // namespace tensorcall::fuzz
