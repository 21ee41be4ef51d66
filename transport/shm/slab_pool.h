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

#include "core/copy_crew.h"
#include "transport/shm/slab.h"

namespace tensorcall::transport {

class SlabPool {
 public:
  // Smaller tensors are faster through the ring.
  static constexpr std::size_t kSmallest = std::size_t{16} << 10;

  enum class Growth : std::uint8_t {
    // For tensors that the user asked for: always make a slab.
    eager,
    // For copies, which can be streamed instead: make one only for a size that keeps coming.
    on_repeat,
  };

  SlabPool(Growth growth, DescriptorQuota quota) : growth_(growth), quota_(std::move(quota)) {}

  // A hold on an otherwise idle slab, or null if there is none and none should or can be made.
  detail::Ref<SlabHold> acquire(std::size_t size);
  // Forgets the slabs that have gone unused for a few calls of this. Their tensors stay valid.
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
  struct SizeClass {
    std::vector<Entry> entries;
    std::size_t misses = 0;
    int idle_trims = 0;
  };

  std::shared_ptr<Slab> grow(SizeClass& size_class, std::size_t capacity);

  const Growth growth_;
  const DescriptorQuota quota_;
  std::mutex mutex_;
  std::unordered_map<std::size_t, SizeClass> classes_;
  std::size_t bytes_ = 0;
};

// Memory that can be given or shared. Slabs cost descriptors, so small tensors, such as a model's biases, are
// packed into common ones. So are large tensors once there are many.
class SlabAllocator {
 public:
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

// What all of an agent's shared-memory connections have in common.
struct SlabPools {
  DescriptorQuota quota;
  SlabPool copies{SlabPool::Growth::on_repeat, quota};
  SlabPool gifts{SlabPool::Growth::eager, quota};
  SlabAllocator allocator{gifts};
  core::CopyCrew crew;
};

}  // namespace tensorcall::transport
