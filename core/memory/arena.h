// One large mapping, given out by whole pages, so that a tensor costs no mapping and keeps no other alive.
// Touching a fresh page costs many times more than copying into it, so pages that come back stay resident for
// a while, as far as the idle budget allows. Thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <vector>

#include "core/memory/free_list.h"
#include "core/os/system.h"

namespace tensorcall::core {

using Pages = std::span<std::byte>;

// Whole pages waste at most a quarter of this much. Smaller tensors belong on the heap.
inline std::size_t smallest_in_arena() noexcept { return 4 * page_size(); }

class Arena {
 public:
  enum class Source : std::uint8_t { resident, fresh };

  // A training step may take a few seconds, and its pages should still be there for the next one.
  static constexpr unsigned kSecondsPerTrim = 5;

  struct Usage {
    std::size_t used = 0;
    std::size_t idle = 0;
  };

  // Gives out the mapping's first `capacity` bytes, in multiples of `page`.
  Arena(Mapping mapping, std::size_t capacity, std::size_t page, Backing backing);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  // Empty if there is no room of that kind.
  Pages take(std::size_t size, Source source);
  void give_back(Pages pages) noexcept;

  // Frees the pages that have lain idle since the call before this one.
  void trim();
  // Frees every idle page. From now on it keeps none, and gives none out.
  void close();

  const Mapping& mapping() const noexcept { return mapping_; }
  std::byte* data() const noexcept { return mapping_.data(); }
  std::size_t capacity() const noexcept { return capacity_; }
  Usage usage();
  // Whether it holds nothing, or is closed.
  bool is_spent();

 private:
  void free(Pages pages) noexcept;

  const Mapping mapping_;
  const std::size_t capacity_;
  const std::size_t page_;
  const Backing backing_;
  const Lineage lineage_;

  std::mutex mutex_;
  FreeList resident_;
  FreeList fresh_;
  // By page: whether it has come back since the last `trim`.
  std::vector<bool> is_recent_;
  bool is_closed_ = false;
};

}  // namespace tensorcall::core
