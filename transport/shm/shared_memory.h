// What all of an agent's shared-memory connections have in common. Thread-safe.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "core/memory/parallel_copy.h"
#include "transport/shm/retention.h"
#include "transport/shm/send_arena.h"
#include "transport/shm/slab_pool.h"

namespace tensorcall::transport {

class SharedMemory {
 public:
  struct Usage {
    // What this agent has made, in use or not.
    std::size_t made = 0;
    // Received tensors, and copies that wait to be sent.
    std::size_t held = 0;
  };

  // For one connection. They are trimmed here, where that holds up none of its calls.
  std::shared_ptr<SendArenas> make_arenas();
  // About once a second.
  void trim();
  Usage usage();

  const DescriptorQuota quota;
  SlabPool slabs{quota};
  SlabAllocator allocator{slabs};
  core::ParallelCopier copier;
  const std::shared_ptr<Retention> retention = std::make_shared<Retention>();

 private:
  std::vector<std::shared_ptr<SendArenas>> all_arenas();

  std::mutex mutex_;
  std::vector<std::weak_ptr<SendArenas>> arenas_;
  std::atomic<unsigned> trims_{0};
};

}  // namespace tensorcall::transport
