// The free ranges of an address space, with neighbours merged. Not thread-safe.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "core/memory/node_allocator.h"

namespace tensorcall::core {

class FreeList {
 public:
  // Sizes by start.
  using ByStart = std::map<std::size_t, std::size_t, std::less<>,
                           NodeAllocator<std::pair<const std::size_t, std::size_t>>>;

  void add(std::size_t start, std::size_t size);
  // Removes the front of the smallest range that fits, and returns its start. Among equals that is the
  // lowest, so steady traffic keeps to the same memory.
  std::optional<std::size_t> take(std::size_t size);
  ByStart take_all();

  std::size_t total() const noexcept { return total_; }

 private:
  using SizeAndStart = std::pair<std::size_t, std::size_t>;

  void insert(std::size_t start, std::size_t size);
  ByStart::iterator erase(ByStart::iterator range);

  ByStart by_start_;
  std::set<SizeAndStart, std::less<>, NodeAllocator<SizeAndStart>> by_size_;
  std::size_t total_ = 0;
};

}  // namespace tensorcall::core
