// Memory for a publisher's chunks. It comes in huge pages, which are several times quicker to fill for the
// first time than the heap's, and a chunk's pages return to the system with it. Thread-safe.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include <tensorcall/buffer.h>

namespace tensorcall::training {

class ChunkMemory : public std::enable_shared_from_this<ChunkMemory> {
 public:
  ChunkMemory() = default;
  ChunkMemory(const ChunkMemory&) = delete;
  ChunkMemory& operator=(const ChunkMemory&) = delete;
  ~ChunkMemory();

  // The buffer keeps this alive. Throws std::bad_alloc.
  Buffer copy_of(std::span<const std::byte> bytes);

 private:
  class Pages;

  std::byte* take(std::size_t size);

  std::mutex mutex_;
  std::vector<void*> mappings_;
  std::span<std::byte> untouched_;
  // By size. A model's next version has chunks of the same sizes.
  std::multimap<std::size_t, std::byte*> returned_;
};

}  // namespace tensorcall::training
