// The free ranges of an address space, with neighbours merged. Not thread-safe.
#pragma once

#include <cstddef>
#include <map>
#include <memory_resource>
#include <optional>
#include <set>
#include <utility>

namespace tensorcall::core {

class FreeList {
 public:
  void add(std::size_t start, std::size_t size);
  // Removes the front of the smallest range that fits, and returns its start. Among equals that is the
  // lowest, so steady traffic keeps to the same memory.
  std::optional<std::size_t> take(std::size_t size);
  // Removes all the ranges, and returns their sizes by start.
  std::map<std::size_t, std::size_t> take_all();

  std::size_t total() const noexcept { return total_; }

 private:
  using ByStart = std::pmr::map<std::size_t, std::size_t>;

  void insert(std::size_t start, std::size_t size);
  ByStart::iterator erase(ByStart::iterator range);

  // So that a warm call allocates no node.
  std::pmr::unsynchronized_pool_resource nodes_;
  ByStart by_start_{&nodes_};
  std::pmr::set<std::pair<std::size_t, std::size_t>> by_size_{&nodes_};
  std::size_t total_ = 0;
};

}  // namespace tensorcall::core
