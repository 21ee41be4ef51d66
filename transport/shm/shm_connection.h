// Frames between two processes on one machine, through a ring each way. It is the wire of a SlabPath, which
// carries the large buffers and reads the side channel.
#pragma once

#include <functional>
#include <memory>

#include <tensorcall/transport.h>

#include "core/os/system.h"
#include "transport/shm/ring.h"
#include "transport/shm/side_channel.h"
#include "transport/stream/frame_reader.h"
#include "transport/stream/frame_writer.h"

namespace tensorcall::transport {

class ShmConnection final : public Connection, private ByteStream {
 public:
  using Locate = std::function<Buffer(Location, std::size_t, const Intake&)>;

  // Makes the rings and sends them to the dialer. Returns null, and leaves the channel, if the user has too
  // many descriptors on their way between processes just now.
  static std::unique_ptr<ShmConnection> accept(SideChannel&& channel);
  // Takes the rings, which must be waiting in the channel.
  static std::unique_ptr<ShmConnection> dial(SideChannel channel);

  // `side` says which of the two rings in `rings` this end writes.
  ShmConnection(SideChannel channel, core::Mapping rings, int side);
  ShmConnection(const ShmConnection&) = delete;
  ShmConnection& operator=(const ShmConnection&) = delete;

  bool send(Frame& frame, bool more) override;
  bool flush(std::vector<Frame>& finished) override { return has_unwritten() && write_on(finished); }
  Step receive(Frame& frame, const Intake& intake) override;
  void detach(std::uint64_t ticket) override { writer_.detach(ticket); }
  bool detach_some(std::uint64_t ticket) override { return writer_.detach_some(ticket); }
  bool cancel(std::uint64_t ticket, std::vector<Frame>& finished) override {
    return writer_.cancel(ticket, finished);
  }
  Wakeup arm(const Waker& waker) override;
  Wakeup disarm() override;
  WakeWord wake_word() override;
  void trim() override { writer_.trim(); }
  Traffic traffic() const override;

  // These are for the path.

  SideChannel& channel() noexcept { return channel_; }
  // `send`, for a frame whose buffers lie at those locations.
  bool send_located(Frame& frame, std::span<const Location> locations) {
    return writer_.send(frame, false, locations);
  }
  // Before the first `receive`: how to get the buffer at a location that the peer has sent.
  void locate_with(Locate locate) noexcept { locate_ = std::move(locate); }
  bool has_unwritten() const noexcept { return !writer_.idle(); }
  bool has_unread() const noexcept { return reader_.has_work() || incoming_.has_data(); }

 private:
  std::size_t write(std::span<const iovec> spans) override;
  std::size_t read(std::span<const iovec> spans) override;
  Buffer locate(Location location, std::size_t size, const Intake& intake) override {
    return locate_(location, size, intake);
  }

  // Out of line, so that small frames and empty polls do not pay for their stack frames.
  [[gnu::noinline]] bool write_on(std::vector<Frame>& finished);
  [[gnu::noinline]] Step read_stream(Frame& frame, const Intake& intake);
  [[gnu::noinline]] void wake_peer() noexcept;

  SideChannel channel_;
  const std::shared_ptr<core::Mapping> rings_;
  RingWriter outgoing_;
  RingReader incoming_;
  std::atomic<std::uint32_t>& own_word_;
  std::atomic<std::uint32_t>& peers_word_;
  Locate locate_;
  FrameWriter writer_{*this};
  FrameReader reader_{*this};
  // Of the frames that were records of their own, whose header is as long as a chunk's.
  Traffic messages_;
};

}  // namespace tensorcall::transport
