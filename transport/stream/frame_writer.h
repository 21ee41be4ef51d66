// The sending half of a Connection over a ByteStream. Writes from the frames' own memory, coalesces small
// frames that cannot leave at once, and lets them overtake large ones. Calls must not overlap.
#pragma once

#include <cstdint>
#include <list>
#include <span>
#include <vector>

#include <tensorcall/frame.h>

#include "transport/stream/byte_stream.h"
#include "transport/stream/span_queue.h"

namespace tensorcall::transport {

class FrameWriter {
 public:
  explicit FrameWriter(ByteStream& stream) : stream_(stream) {}

  // These five are Connection's. `locations` is empty, or has an entry for each buffer of the frame.
  bool send(Frame& frame, bool more, std::span<const Location> locations = {});
  bool flush(std::vector<Frame>& finished);
  void detach(std::uint64_t ticket);
  bool detach_some(std::uint64_t ticket);
  bool cancel(std::uint64_t ticket, std::vector<Frame>& finished);

  bool idle() const noexcept {
    return batch_.empty() && queued_.empty() && large_.empty() && aborted_.empty();
  }
  void trim();
  std::uint64_t bytes_written() const noexcept { return bytes_written_; }

 private:
  using ByteVector = detail::SmallVector<std::byte, 256>;
  // A chunk header and a buffer table.
  using Opening = detail::SmallVector<std::uint64_t, 16>;

  struct Large {
    Frame frame;
    Opening opening;
    // What is in no batch yet.
    SpanQueue body;
    // Stands in for the frame's memory after `detach`. It is filled from its end.
    Buffer copy;
    std::size_t copied_bytes = 0;
    bool has_locations = false;
    bool opened = false;
  };

  std::list<Large>::iterator find(std::uint64_t ticket);
  [[gnu::noinline]] bool send_in_ranges(Frame& frame, bool more, std::span<const Location> locations);
  void send_whole(std::span<const iovec> chunk, std::size_t size, bool more);
  void enqueue(std::span<const iovec> chunk, std::size_t written);
  bool write_batch();
  void start_batch();
  void copy_batch();
  bool front_is_written() const noexcept;

  ByteStream& stream_;
  // Whole chunks, copied, that go before the next chunk of a large frame.
  ByteVector queued_;
  // Frames that open only to be dropped, which must wait until no other is open.
  ByteVector aborted_;
  // Only the first is ever partly written.
  std::list<Large> large_;

  // What is being written. Nothing may come between its bytes.
  SpanQueue batch_;
  ByteVector batch_bytes_;
  ChunkHeader batch_header_;
  bool batch_uses_front_ = false;

  std::uint64_t bytes_written_ = 0;
};

}  // namespace tensorcall::transport
