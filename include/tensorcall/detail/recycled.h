// A base for the small objects that every call makes and drops. Each thread keeps a few of their blocks, so
// that a warm call does not visit the heap.
#pragma once

#include <cstddef>
#include <new>

#include <tensorcall/detail/export.h>

namespace tensorcall::detail {

// Derived classes need a virtual destructor, which is what gets the size right.
struct TENSORCALL_API Recycled {
  static void* operator new(std::size_t size);
  static void operator delete(void* block, std::size_t size) noexcept;

  // A user's result or continuation may need more alignment than the blocks have.
  static void* operator new(std::size_t size, std::align_val_t alignment) {
    return ::operator new(size, alignment);
  }
  static void operator delete(void* block, std::align_val_t alignment) noexcept {
    ::operator delete(block, alignment);
  }
};

}  // namespace tensorcall::detail
