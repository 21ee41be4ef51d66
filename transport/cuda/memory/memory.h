// GPU memory in a user's hands: the storage of a tensor that was allocated or received.
#pragma once

#include <atomic>
#include <memory>

#include <tensorcall/buffer.h>

#include "transport/cuda/memory/fence.h"
#include "transport/cuda/memory/pool.h"

namespace tensorcall::transport::cuda {

class Memory final : public detail::Storage {
 public:
  struct Tenancy {
    // Keeps the memory from other uses. It lasts until the work is done that is on `stream` when the last
    // tensor goes.
    std::shared_ptr<const void> lease;
    Gpu& gpu;
    Stream stream;
    Access access = Access::write;
    // Set if it is from `allocate`, so that a peer may map it.
    const Range* lendable = nullptr;
  };

  static Buffer buffer(std::byte* data, std::size_t size, Tenancy tenancy) {
    const Device device = Device::cuda(tenancy.gpu.index());
    return {data, size, detail::make_ref<Memory>(std::move(tenancy)), device};
  }

  // Any tensor that exists now on that GPU may be used on this stream too.
  static void hand_over_to(int index, Stream stream);

  explicit Memory(Tenancy tenancy);
  ~Memory() override;

  bool is_read_only() const noexcept override { return tenancy_.access == Access::read; }

  // As core::InTransit's. Both streams must outlive the memory.
  void use_on(Stream stream);

  // What a message holds in place of this, so that the stream need not outlive the message.
  const std::shared_ptr<const void>& lease() const noexcept { return tenancy_.lease; }
  const Range* lendable() const noexcept { return tenancy_.lendable; }

  // A peer may still be reading what was shared, so it must never become another's own.
  void mark_shared() noexcept { was_shared_.store(true, std::memory_order_relaxed); }
  bool can_be_given() const noexcept override { return !was_shared_.load(std::memory_order_relaxed); }

 private:
  // Destroyed last, so that it is the fence which ends the lease.
  Fence last_use_;
  const Tenancy tenancy_;
  const std::uint64_t hand_overs_before_;
  const core::Lineage lineage_;
  // Relaxed: `give` reads it only after the last other reference was dropped.
  std::atomic<bool> was_shared_{false};
};

}  // namespace tensorcall::transport::cuda
