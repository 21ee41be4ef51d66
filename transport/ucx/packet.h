// What the two ends of a trusted connection exchange, as active messages or as frames on their TCP connection
// (docs/ucx.md).
#pragma once

#include <cstdint>

#include <tensorcall/buffer.h>

namespace tensorcall::transport::ucx {

struct PacketHeader {
  enum class Kind : std::uint32_t {
    // These four are records: they are numbered, and take effect in order.
    whole = 1,  // a FrameTable, the head and the buffers
    open = 2,   // a FrameTable and the head; the buffers follow in pieces
    abort = 3,  // the offset at which the frame that was opened last is cut off
    ack = 4,
    // Bytes of the open frames' buffers.
    piece = 5,
    // The first message of each worker, which shows that UCX reaches the peer.
    probe = 6,
    // These two travel by TCP alone.
    address = 7,  // of the sender's worker
    give_up = 8,  // the reason, or nothing if the connection is closing
  };

  Kind kind = Kind::ack;
  // In a probe, 1 if the sender's worker takes GPU memory.
  std::uint32_t has_cuda = 0;
  // A record's number, a piece's offset among the bytes of all pieces, or an address's generation.
  std::uint64_t position = 0;
  // How many of the receiver's records the sender has. For a piece, how many of its own must come first.
  std::uint64_t records = 0;
  // How many bytes of the receiver's pieces the sender has, with no gap.
  std::uint64_t piece_bytes = 0;
};

static_assert(sizeof(PacketHeader) == 32);

// Followed by each buffer's size, as 8 bytes.
struct FrameTable {
  std::uint64_t head_bytes = 0;
  std::uint64_t buffer_count = 0;
};

struct Packet {
  PacketHeader header;
  Buffer payload;
};

// The most that a piece has.
inline constexpr std::size_t kLargestPiece = std::size_t{4} << 20;

}  // namespace tensorcall::transport::ucx
