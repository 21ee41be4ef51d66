// For the nodes of maps and sets that every call changes, so that a warm one does not visit the heap.
#pragma once

#include <cstddef>

#include <tensorcall/detail/recycled.h>

namespace tensorcall::core {

template <class T>
struct NodeAllocator {
  using value_type = T;

  NodeAllocator() = default;
  template <class Other>
  NodeAllocator(const NodeAllocator<Other>& /*other*/) noexcept {}

  T* allocate(std::size_t count) { return static_cast<T*>(detail::Recycled::operator new(bytes_of(count))); }
  void deallocate(T* nodes, std::size_t count) noexcept {
    detail::Recycled::operator delete(nodes, bytes_of(count));
  }
  bool operator==(const NodeAllocator&) const = default;

 private:
  static std::size_t bytes_of(std::size_t count) noexcept { return count * sizeof(T[1]); }
};

}  // namespace tensorcall::core
