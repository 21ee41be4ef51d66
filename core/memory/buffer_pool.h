// Private memory for received tensors, and for copies that wait to be sent. A buffer costs at most a quarter
// more than its size. Thread-safe; buffers may outlive the pool.
#pragma once

#include <atomic>
#include <cstddef>

#include <tensorcall/buffer.h>

#include "core/memory/arena_set.h"

namespace tensorcall::core {

class BufferPool {
 public:
  BufferPool();
  BufferPool(const BufferPool&) = delete;
  BufferPool& operator=(const BufferPool&) = delete;
  ~BufferPool() { close(); }

  // Throws Error if the system has no room.
  Buffer allocate(std::size_t size);
  // Frees the pages and small objects that have lain idle since the call before this one.
  void trim();
  // Frees every idle page, and keeps none from now on.
  void close() noexcept;
  Arena::Usage usage() const;

 private:
  ArenaSet<Arena> small_pages_;
  ArenaSet<Arena> huge_pages_;
  std::atomic<bool> is_closed_{false};
};

}  // namespace tensorcall::core
