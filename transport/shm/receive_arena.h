// A peer's arena, in which received tensors lie. They must behave as ordinary memory does across a fork, so
// a fork that finds any moves them to private pages at the same addresses, and the sender starts a new arena.
// Thread-safe.
#pragma once

#include <cstddef>
#include <memory>
#include <mutex>

#include <tensorcall/buffer.h>

#include "core/memory/arena.h"
#include "transport/shm/retention.h"

namespace tensorcall::transport {

class ReceiveArena : public std::enable_shared_from_this<ReceiveArena> {
 public:
  // Throws Error.
  ReceiveArena(const core::Descriptor& file, std::shared_ptr<Retention> retention);
  ReceiveArena(const ReceiveArena&) = delete;
  ReceiveArena& operator=(const ReceiveArena&) = delete;
  ~ReceiveArena();

  // Takes over the pages that the sender has lent. Throws SerializationError if they are not the arena's.
  Buffer take(std::size_t offset, std::size_t size);
  // Whether a fork has made it private. A tensor that arrives there all the same must be copied before
  // `close`.
  bool is_private() const noexcept { return is_private_.load(std::memory_order_relaxed); }
  // No more tensors arrive. Frees all but the pages of those that are alive, which then free their own.
  void close() noexcept;

 private:
  class Loan;

  void release(Loan& loan) noexcept;
  void hand_back(core::Pages pages) noexcept;
  void make_private() noexcept;
  void free_unused() noexcept;

  const std::shared_ptr<Retention> retention_;
  const core::Lineage lineage_;
  const core::Mapping view_;
  core::Mapping spare_;
  const std::size_t capacity_;

  std::mutex mutex_;
  Loan* loans_ = nullptr;
  // Once the view is private: the file itself, until `close`.
  core::Mapping shared_;
  // Written under the lock.
  std::atomic<bool> is_private_{false};
  bool is_closed_ = false;

  // Holds the lock across each fork. Last, so that it goes first.
  const core::ForkHook fork_hook_;
};

}  // namespace tensorcall::transport
