// Frames between two processes on one machine. Small ones go through a ring, and large buffers through
// arenas and slabs.
#pragma once

#include <list>
#include <memory>

#include <tensorcall/transport.h>

#include "transport/shm/importer.h"
#include "transport/shm/placement.h"
#include "transport/shm/ring.h"
#include "transport/shm/shared_memory.h"
#include "transport/stream/frame_reader.h"
#include "transport/stream/frame_writer.h"

namespace tensorcall::transport {

class ShmConnection final : public Connection, private ByteStream {
 public:
  // Makes the rings and sends them to the dialer. Returns null, and leaves the channel, if the user has too
  // many descriptors on their way between processes just now.
  static std::unique_ptr<Connection> accept(SideChannel&& channel, std::shared_ptr<SharedMemory> memory);
  // Takes the rings, which must be waiting in the channel.
  static std::unique_ptr<Connection> dial(SideChannel channel, std::shared_ptr<SharedMemory> memory);

  // `side` says which of the two rings in `rings` this end writes.
  ShmConnection(SideChannel channel, core::Mapping rings, int side, std::shared_ptr<SharedMemory> memory);
  ShmConnection(const ShmConnection&) = delete;
  ShmConnection& operator=(const ShmConnection&) = delete;
  ~ShmConnection() override { arenas_->close(); }

  bool send(Frame& frame, bool more) override;
  bool flush(std::vector<Frame>& finished) override;
  Step receive(Frame& frame, const Intake& intake) override;
  void detach(std::uint64_t ticket) override;
  bool detach_some(std::uint64_t ticket) override;
  bool cancel(std::uint64_t ticket, std::vector<Frame>& finished) override;
  Wakeup arm(const Waker& waker) override;
  Wakeup disarm() override;
  WakeWord wake_word() override;
  void on_ready() override { importer_.read_notes(); }
  void trim() override;
  Allocator send_allocator() override;
  Traffic traffic() const override;

 private:
  // A frame whose buffers are still being copied into an arena.
  struct Copying {
    Frame frame;
    Placement placement;
  };

  std::size_t write(std::span<const iovec> spans) override;
  std::size_t read(std::span<const iovec> spans) override;
  Buffer locate(Location location, std::size_t size, const Intake& intake) override {
    return importer_.take(location, size, intake);
  }

  bool has_nothing_to_write() const noexcept {
    return detached_.empty() && copying_.empty() && writer_.idle();
  }
  // Out of line, so that small frames and empty polls do not pay for their stack frames.
  [[gnu::noinline]] bool place(Frame& frame);
  [[gnu::noinline]] bool write_on(std::vector<Frame>& finished);
  [[gnu::noinline]] Step read_stream(Frame& frame, const Intake& intake);
  [[gnu::noinline]] void wake_peer() noexcept;

  std::list<Copying>::iterator find(std::uint64_t ticket);
  void send_copied(std::list<Copying>::iterator copied, std::vector<Frame>& finished);

  SideChannel channel_;
  const std::shared_ptr<core::Mapping> rings_;
  std::shared_ptr<SharedMemory> memory_;
  RingWriter outgoing_;
  RingReader incoming_;
  std::atomic<std::uint32_t>& own_word_;
  std::atomic<std::uint32_t>& peers_word_;
  const std::shared_ptr<SendArenas> arenas_ = memory_->make_arenas();
  Exporter exporter_{channel_};
  Importer importer_{channel_, memory_->quota, memory_->retention};
  FrameWriter writer_{*this};
  FrameReader reader_{*this};
  std::list<Copying> copying_;
  // Finished by `detach`, and waiting for `flush` to hand them back.
  std::vector<Frame> detached_;
  std::uint64_t bytes_copied_ = 0;
  // Of the frames that were records of their own, whose header is as long as a chunk's.
  Traffic messages_;
};

}  // namespace tensorcall::transport
