// An ordered, non-blocking stream of bytes, and how frames are laid out on one (docs/wire-format.md).
#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include <tensorcall/error.h>
#include <tensorcall/transport.h>

namespace tensorcall::transport {

// Where a buffer lies that travels outside the stream. Its meaning is the stream's own.
using Location = std::uint64_t;
inline constexpr Location kInStream = 0;

class ByteStream {
 public:
  virtual ~ByteStream() = default;

  // Both return how many bytes they moved, which may be none, and throw once the stream has ended.
  virtual std::size_t write(std::span<const iovec> spans) = 0;
  virtual std::size_t read(std::span<const iovec> spans) = 0;

  virtual Buffer locate(Location /*location*/, std::size_t /*size*/, const Intake& /*intake*/) {
    throw SerializationError("the peer sent a buffer outside the stream, which this transport cannot do");
  }
};

// A small frame is one chunk. A large one is many, and small frames may come between them.
struct ChunkHeader {
  enum class Type : std::uint8_t {
    // Followed by the buffer table and the frame's whole body.
    whole = 1,
    // Followed by the buffer table. The body comes in `data` chunks.
    open = 2,
    data = 3,
    // The open frame is dropped.
    abort = 4,
  };

  Type type = Type::whole;
  // The table has a Location after each buffer's size.
  std::uint8_t located = 0;
  std::uint16_t reserved = 0;
  std::uint32_t buffer_count = 0;
  // Bytes in the frame's head or, for `data`, in this chunk.
  std::uint64_t length = 0;
};

static_assert(sizeof(ChunkHeader) == 16);

}  // namespace tensorcall::transport
