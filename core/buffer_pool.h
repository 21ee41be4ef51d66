// Private memory for received tensors. Touching fresh pages costs many times more than copying into them, so
// large blocks are reused. Thread-safe; buffers may outlive the pool, and dropping one takes no lock.
#pragma once

#include <cstddef>
#include <memory>

#include <tensorcall/buffer.h>

namespace tensorcall::core {

// Rounds up to one of four sizes per doubling. Pages beyond the size asked for are never touched.
std::size_t size_class(std::size_t size) noexcept;

class BufferPool {
 public:
  BufferPool();
  BufferPool(const BufferPool&) = delete;
  BufferPool& operator=(const BufferPool&) = delete;
  ~BufferPool() { close(); }

  Buffer allocate(std::size_t size);
  // Frees the blocks that have lain idle since the call before this one.
  void trim();
  // Frees every idle block, and keeps none from now on.
  void close() noexcept;
  std::size_t idle_bytes() const;

 private:
  struct Shelf;
  class Loan;
  std::shared_ptr<Shelf> shelf_;
};

}  // namespace tensorcall::core
