// Memory for a publisher's chunks. It comes in huge pages, which are several times quicker to fill for the
// first time than the heap's, and most of what is freed returns to the system at once. Thread-safe.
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

  // The buffer keeps this alive. These throw std::bad_alloc.
  Buffer allocate(std::size_t size);
  Buffer copy_of(std::span<const std::byte> bytes);

 private:
  class Pages;

  std::byte* take(std::size_t size);
  void give_back(std::byte* data, std::size_t size);

  std::mutex mutex_;
  std::vector<void*> mappings_;
  std::span<std::byte> untouched_;
  // By size. A model's next version has chunks of the same sizes.
  std::multimap<std::size_t, std::byte*> resident_;
  std::multimap<std::size_t, std::byte*> returned_;
  std::size_t used_bytes_ = 0;
  std::size_t resident_bytes_ = 0;
};

}  // namespace tensorcall::training
