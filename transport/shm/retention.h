// What one agent's received tensors keep alive in shared memory. Thread-safe. Relaxed: the counts guard no
// other data.
#pragma once

#include <atomic>
#include <cstddef>

namespace tensorcall::transport {

struct Retention {
  // Each sender that leaves, and each fork, can leave one more behind.
  static constexpr int kMostLeftovers = 64;

  // While this holds, tensors are copied to private memory as they arrive, which takes no further mappings.
  bool has_too_many_leftovers() const noexcept {
    return leftovers.load(std::memory_order_relaxed) >= kMostLeftovers;
  }

  std::atomic<std::size_t> bytes{0};
  // Arenas and slabs that take no new tensors, and stay mapped for their old ones.
  std::atomic<int> leftovers{0};
};

}  // namespace tensorcall::transport
