// The slabs that one agent has made, kept for reuse: a fresh one costs many times more to fill than one whose
// pages are in place. Thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include <tensorcall/detail/ref.h>

#include "transport/shm/slab.h"

namespace tensorcall::transport {

class SlabPool {
 public:
  explicit SlabPool(DescriptorQuota quota) : quota_(std::move(quota)) {}

  // A hold on an otherwise idle slab, or null if none can be made.
  detail::Ref<SlabHold> acquire(std::size_t size);
  // Forgets the slabs that have gone unused for a few calls of this, and idle ones beyond the idle budget.
  // Their tensors stay valid.
  void trim();
  std::size_t bytes() {
    const std::lock_guard lock(mutex_);
    return bytes_;
  }

 private:
  struct Entry {
    std::shared_ptr<Slab> slab;
    int idle_trims = 0;
  };

  std::shared_ptr<Slab> grow(std::size_t capacity);
  void forget_beyond_budget();

  const DescriptorQuota quota_;
  std::mutex mutex_;
  // By capacity.
  std::unordered_map<std::size_t, std::vector<Entry>> classes_;
  std::size_t bytes_ = 0;
};

// Memory that can be given or shared. Slabs cost descriptors, so small tensors, such as a model's biases, are
// packed into common ones. So are large tensors once there are many.
class SlabAllocator {
 public:
  // Smaller tensors are faster through the ring than as gifts.
  static constexpr std::size_t kSmallestGift = std::size_t{16} << 10;

  explicit SlabAllocator(SlabPool& pool) : pool_(pool) {}

  // Nothing if the size is zero or no slab can be had.
  std::optional<Buffer> allocate(std::size_t size);

  // Lets go of the open slabs that hold no tensor.
  void trim();

 private:
  struct Packing {
    // It is never idle, so that no two tensors get the same bytes.
    detail::Ref<SlabHold> open;
    std::size_t used = 0;
  };

  std::optional<Buffer> acquire_alone(std::size_t size);
  std::optional<Buffer> pack(Packing& packing, std::size_t size, std::size_t slab_size);

  SlabPool& pool_;
  std::mutex mutex_;
  Packing small_;
  Packing large_;
  // The slabs of large tensors.
  std::vector<std::weak_ptr<Slab>> in_use_;
};

}  // namespace tensorcall::transport
