// The receiving half of a Connection over a ByteStream. Metadata is parsed from a private copy, and large
// buffers are read straight into their destination. Calls must not overlap.
#pragma once

#include <cstdint>
#include <vector>

#include <tensorcall/transport.h>

#include "transport/stream/byte_stream.h"
#include "transport/stream/span_queue.h"

namespace tensorcall::transport {

class FrameReader {
 public:
  explicit FrameReader(ByteStream& stream);

  // Connection::receive. Reads from the stream at most once.
  Connection::Step receive(Frame& frame, const Intake& intake);
  // The next `receive` reads even if the last one emptied the stream.
  void expect_bytes() noexcept { drained_ = false; }

  // `receive` may have something to do even if the stream has nothing new.
  bool has_work() const noexcept { return has_work_; }
  // Between two frames: what has been read beyond the last.
  std::span<const std::byte> unparsed() const noexcept { return {staging_.data() + begin_, staged()}; }
  std::uint64_t bytes_read() const noexcept { return bytes_read_; }

 private:
  struct Incoming {
    void expect(std::span<std::byte> range, LentMemory* owner) {
      body.push(range.data(), range.size());
      if (owner != nullptr) lent = owner;
    }

    Frame frame;
    // The frame's memory that is still to be filled.
    SpanQueue body;
    // Those of the buffers that get their memory once the head has arrived.
    std::vector<std::uint64_t> sizes;
    // The bytes that are still to come.
    std::uint64_t missing = 0;
    // Null unless some of the body is lent. The frame keeps it alive.
    LentMemory* lent = nullptr;
    bool open = false;
  };

  bool parse(Frame& frame, const Intake& intake);
  bool fill_chunk(const Intake& intake);
  bool begin_chunk(const ChunkHeader& header, const std::byte* table, Frame& frame, const Intake& intake);
  template <class Fill>
  void allocate(Frame& frame, const ChunkHeader& header, const std::byte* table, const Intake& intake,
                Fill fill);
  void open(Incoming& incoming, const ChunkHeader& header, const std::byte* table, const Intake& intake);
  static void add_parts(Incoming& incoming, const Intake& intake);
  bool read();
  bool read_stream(Incoming* target);

  std::size_t staged() const noexcept { return end_ - begin_; }

  ByteStream& stream_;

  // Bytes that are read and not yet parsed lie between begin_ and end_.
  Buffer staging_;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
  // The next chunk's header and table need this many bytes side by side.
  std::size_t needed_ = 0;

  Incoming small_;
  Incoming large_;
  // The frame that the current chunk belongs to.
  Incoming* current_ = nullptr;
  std::size_t chunk_left_ = 0;

  bool has_work_ = false;
  // The last read emptied the stream, so that another straight after it would be a wasted system call.
  bool drained_ = false;
  std::uint64_t bytes_read_ = 0;
};

}  // namespace tensorcall::transport
