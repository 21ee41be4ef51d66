// A block of shared memory that tensors live in. Every process that holds a buffer in it counts in the slab's
// trailer, and its creator reuses it when that count is zero. So freeing a tensor sends no message.
// Thread-safe.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include <tensorcall/buffer.h>

#include "core/fork.h"
#include "core/system.h"

namespace tensorcall::transport {

// Bounds the descriptors that one agent's slabs keep open, so that they never starve the program of them.
class DescriptorQuota {
 public:
  DescriptorQuota();

  // Null if none is left. Dropping it returns the share.
  std::shared_ptr<void> take() const;

 private:
  std::shared_ptr<std::atomic<long>> left_;
};

class Slab {
 public:
  // A new slab. `share` is from a DescriptorQuota.
  Slab(std::size_t capacity, std::shared_ptr<void> share);
  // A peer's slab. Without a share its descriptor is closed, and it cannot be passed on.
  Slab(core::Descriptor file, std::shared_ptr<void> share, bool read_only = false);

  // The same in every process.
  std::uint64_t id() const noexcept { return id_; }
  const core::Descriptor& file() const noexcept { return file_; }
  std::byte* data() const noexcept { return mapping_.data(); }
  std::size_t capacity() const noexcept { return capacity_; }
  bool is_read_only() const noexcept { return read_only_; }

  // Relaxed: the caller has a hold already, or is the creator of an idle slab.
  void add_holds(std::int64_t count) noexcept { trailer().holds.fetch_add(count, std::memory_order_relaxed); }
  // Release and acquire: a holder's last access comes before the creator's next write.
  void drop_hold() noexcept { trailer().holds.fetch_sub(1, std::memory_order_release); }
  std::int64_t holds() const noexcept { return trailer().holds.load(std::memory_order_acquire); }
  bool idle() const noexcept { return holds() == 0; }

 private:
  struct Trailer {
    std::uint64_t id;
    std::atomic<std::int64_t> holds;
  };

  Trailer& trailer() const noexcept { return *reinterpret_cast<Trailer*>(data() + capacity_); }

  std::shared_ptr<void> share_;
  core::Descriptor file_;
  core::Mapping mapping_;
  std::size_t capacity_ = 0;
  std::uint64_t id_ = 0;
  bool read_only_ = false;
};

// Owns one hold, which must have been added already.
class SlabHold final : public detail::Storage {
 public:
  explicit SlabHold(std::shared_ptr<Slab> slab) : slab_(std::move(slab)) {}
  // Nobody learns when a child is done with its copy, so a hold that was forked is never dropped. The pool
  // forgets such a slab in time, and the kernel frees it with its last mapping.
  ~SlabHold() override {
    if (!forked()) slab_->drop_hold();
  }

  // Whoever is given the bytes may write to them, which those who were lent them must not see.
  bool can_be_given() const noexcept override {
    return !is_read_only() && (!lent_.load(std::memory_order_relaxed) || slab_->holds() == 1);
  }
  bool is_read_only() const noexcept override { return slab_->is_read_only(); }
  // Relaxed: only a sole owner can give, and it has seen the release of the lender's reference.
  void mark_lent() noexcept { lent_.store(true, std::memory_order_relaxed); }

  // Whether a parent or child of this process may be reading the same bytes.
  bool forked() const noexcept { return watch_.saw_fork(); }
  const std::shared_ptr<Slab>& slab() const noexcept { return slab_; }

 private:
  std::shared_ptr<Slab> slab_;
  core::ForkWatch watch_;
  std::atomic<bool> lent_{false};
};

}  // namespace tensorcall::transport
