// A block of shared memory from which `allocate` takes tensors, so that they can be given or shared. Every
// process that holds a buffer in it counts in the slab's trailer, and its creator reuses it when that count
// is zero. So freeing a tensor sends no message. Thread-safe.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include <tensorcall/buffer.h>

#include "core/memory/exportable.h"
#include "core/memory/read_only_range.h"
#include "core/os/fork.h"
#include "core/os/system.h"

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
  Slab(const Slab&) = delete;
  Slab& operator=(const Slab&) = delete;
  virtual ~Slab() = default;

  // The same in every process.
  std::uint64_t id() const noexcept { return id_; }
  const core::Descriptor& file() const noexcept { return file_; }
  std::byte* data() const noexcept { return mapping_.data(); }
  std::size_t capacity() const noexcept { return capacity_; }
  bool is_read_only() const noexcept { return read_only_.has_value(); }
  // Whether this process's writes have stopped reaching the others, those to the count included.
  virtual bool is_private() const noexcept { return false; }

  // Relaxed: the caller has a hold already, or is the creator of an idle slab.
  void add_holds(std::int64_t count) noexcept { trailer().holds.fetch_add(count, std::memory_order_relaxed); }
  // Release and acquire: a holder's last access comes before the creator's next write.
  void drop_hold() noexcept { trailer().holds.fetch_sub(1, std::memory_order_release); }
  std::int64_t holds() const noexcept { return trailer().holds.load(std::memory_order_acquire); }
  bool idle() const noexcept { return holds() == 0; }

 protected:
  // A peer's slab that is mapped already.
  Slab(core::Descriptor& file, std::shared_ptr<void> share, core::Mapping mapping);

  const core::Mapping& mapping() const noexcept { return mapping_; }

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
  std::optional<core::ReadOnlyRange> read_only_;
};

// Owns one hold, which must have been added already.
class SlabHold : public core::Exportable {
 public:
  // `size` is that of the tensor that it is for.
  explicit SlabHold(std::shared_ptr<Slab> slab, std::size_t size = 0) : slab_(std::move(slab)), size_(size) {}
  // Nobody learns when a process that does not count is done with the bytes, so its hold is never dropped.
  // The pool forgets such a slab in time, and the kernel frees it with its last mapping.
  ~SlabHold() override {
    if (!has_uncounted_reader()) slab_->drop_hold();
  }

  // Whoever is given the bytes may write to them, which those who were lent them must not see.
  bool can_be_given() const noexcept override {
    return !is_read_only() && !is_exported() && (!is_lent() || slab_->holds() == 1);
  }
  bool is_read_only() const noexcept override { return slab_->is_read_only(); }
  Buffer privately(const Buffer& part) override;
  std::optional<Place> export_place(const Buffer& part) override;

  // Relaxed: only a sole owner can give, and it has seen the release of the other references.
  void mark_lent() noexcept { lent_.store(true, std::memory_order_relaxed); }
  bool is_lent() const noexcept { return lent_.load(std::memory_order_relaxed); }

  // Whether a parent or child of this process, or one that got the file, may be reading the same bytes.
  bool has_uncounted_reader() const noexcept {
    return watch_.saw_fork() || is_exported() || slab_->is_private();
  }
  const std::shared_ptr<Slab>& slab() const noexcept { return slab_; }
  std::size_t size() const noexcept { return size_; }

 protected:
  bool is_exported() const noexcept { return exported_.load(std::memory_order_relaxed); }

 private:
  const std::shared_ptr<Slab> slab_;
  const std::size_t size_;
  const core::ForkWatch watch_;
  std::atomic<bool> lent_{false};
  std::atomic<bool> exported_{false};
};

}  // namespace tensorcall::transport
