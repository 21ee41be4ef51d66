// The bulk path of shared memory. Large buffers travel in arenas and slabs, and the ring carries only their
// locations. Its notes pass descriptors, so they go over the ring's side channel.
#pragma once

#include <list>
#include <memory>

#include "transport/bulk/bulk_path.h"
#include "transport/shm/importer.h"
#include "transport/shm/placement.h"
#include "transport/shm/shared_memory.h"
#include "transport/shm/shm_connection.h"

namespace tensorcall::transport {

class SlabPath final : public BulkPath {
 public:
  SlabPath(std::unique_ptr<ShmConnection> ring, std::shared_ptr<SharedMemory> memory);
  SlabPath(const SlabPath&) = delete;
  SlabPath& operator=(const SlabPath&) = delete;
  ~SlabPath() override { arenas_->close(); }

  bool send(Frame& frame, bool more) override;
  bool flush(std::vector<Frame>& finished) override;
  Step receive(Frame& frame, const Intake& intake) override;
  Wakeup arm(const Waker& waker) override;
  [[gnu::hot]] Wakeup disarm() override { return ring_.disarm(); }
  void on_ready() override { importer_.read_notes(); }
  void trim() override;
  Allocator send_allocator() override;

 private:
  // A frame whose buffers are still being copied into an arena.
  struct Copying {
    Frame frame;
    Placement placement;
  };

  bool holds(std::uint64_t ticket) const override;
  bool detach_held(std::uint64_t ticket) override;
  bool cancel_held(std::uint64_t ticket, std::vector<Frame>& finished) override;
  Traffic own_traffic() const override { return {bytes_copied_, importer_.bytes_received()}; }

  bool has_work() const noexcept { return !copying_.empty() || !detached_.empty(); }
  // Out of line, so that small frames and empty polls do not pay for their stack frames.
  [[gnu::noinline]] bool place(Frame& frame);
  [[gnu::noinline]] bool copy_on(std::vector<Frame>& finished);
  [[gnu::noinline]] Step take_news(Frame& frame, const Intake& intake);

  std::list<Copying>::iterator find(std::uint64_t ticket);
  void send_copied(std::list<Copying>::iterator copied, std::vector<Frame>& finished);

  // The wire, by its own type, so that passing a small frame on to it costs no call.
  ShmConnection& ring_;
  const std::shared_ptr<SharedMemory> memory_;
  const std::shared_ptr<SendArenas> arenas_ = memory_->make_arenas();
  Exporter exporter_{ring_.channel()};
  Importer importer_{ring_.channel(), memory_->quota, memory_->retention};
  std::list<Copying> copying_;
  // Finished by `detach`, and waiting for `flush` to hand them back.
  std::vector<Frame> detached_;
  std::uint64_t bytes_copied_ = 0;
};

}  // namespace tensorcall::transport
