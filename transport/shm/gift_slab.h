// A peer's slab in which gifts have arrived. They are this process's own memory, so a fork moves them to
// private pages at the same addresses, and a gift that is kept does not keep the pages of its neighbours.
// Thread-safe.
#pragma once

#include <functional>
#include <mutex>
#include <set>
#include <vector>

#include "core/memory/arena.h"
#include "core/memory/node_allocator.h"
#include "transport/shm/retention.h"
#include "transport/shm/slab.h"

namespace tensorcall::transport {

class GiftSlab final : public Slab, public std::enable_shared_from_this<GiftSlab> {
 public:
  // As Slab's.
  static std::shared_ptr<GiftSlab> map(core::Descriptor file, std::shared_ptr<void> share,
                                       std::shared_ptr<Retention> retention);
  GiftSlab(core::Descriptor& file, std::shared_ptr<void> share, std::shared_ptr<Retention> retention,
           core::Mapping spare);
  ~GiftSlab() override;

  bool is_private() const noexcept override { return is_private_.load(std::memory_order_relaxed); }

  // Takes over one hold. The bytes must be the slab's.
  Buffer take(std::size_t offset, std::size_t size);
  // Frees the pages of gifts that have gone while others stay.
  void trim() noexcept;
  // No more gifts arrive, so each frees its pages as it goes.
  void close() noexcept;

 private:
  class Gift;

  void release(const Gift& gift) noexcept;
  void make_private() noexcept;
  void free_vacated() noexcept;

  const std::shared_ptr<Retention> retention_;
  const core::Lineage lineage_;
  core::Mapping spare_;
  // Relaxed: whoever misses the change holds bytes that a fork has seen, or that the file still has.
  std::atomic<bool> is_private_{false};

  std::mutex mutex_;
  // Once the mapping is private: the file itself.
  core::Mapping shared_;
  // The gifts that no fork has seen.
  std::set<const Gift*, std::less<>, core::NodeAllocator<const Gift*>> in_file_;
  // The sender cannot reuse them while there is a gift, and may at any time when there is none.
  std::vector<core::Pages> vacated_;
  bool is_closed_ = false;

  // Last, so that it goes first.
  const core::ForkHook fork_hook_;
};

}  // namespace tensorcall::transport
