// Gives a simulation the same addresses in every run, since containers that are keyed by pointers take their
// order from them. Freed memory is overwritten, so that a later use of it is likely to fail.
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <new>

#include "tests/simulation/kernel.h"

namespace tensorcall::simulation {
namespace {

constexpr std::uintptr_t kHeapAddress = std::uintptr_t{1} << 37;
constexpr std::size_t kHeapSize = std::size_t{6} << 30;

// It comes before each block, whose size is a power of two.
struct alignas(std::max_align_t) Header {
  Header* next_free;
  int size_class;
  bool is_free;
};

std::byte* heap = nullptr;
std::size_t heap_used = 0;
std::array<Header*, 64> free_blocks{};

void* allocate(std::size_t size) {
  if (heap == nullptr) {
    void* const mapped = ::mmap(reinterpret_cast<void*>(kHeapAddress), kHeapSize, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped == MAP_FAILED) throw std::bad_alloc();
    heap = static_cast<std::byte*>(mapped);
  }
  const int size_class = std::bit_width(std::max(size, sizeof(Header)) - 1);
  Header* block = free_blocks[size_class];
  if (block != nullptr) {
    free_blocks[size_class] = block->next_free;
  } else {
    if (size >= kHeapSize || 2 * (size + sizeof(Header)) > kHeapSize - heap_used) throw std::bad_alloc();
    block = reinterpret_cast<Header*>(heap + heap_used);
    heap_used += sizeof(Header) + (std::size_t{1} << size_class);
  }
  *block = {.size_class = size_class};
  return block + 1;
}

void release(void* memory) {
  if (heap == nullptr || memory < heap || memory >= heap + kHeapSize) return std::free(memory);
  Header* const block = static_cast<Header*>(memory) - 1;
  if (block->is_free) std::abort();
  std::memset(memory, 0xdd, std::min<std::size_t>(std::size_t{1} << block->size_class, 1024));
  block->is_free = true;
  block->next_free = free_blocks[block->size_class];
  free_blocks[block->size_class] = block;
}

}  // namespace
}  // namespace tensorcall::simulation

void* operator new(std::size_t size) {
  if (tensorcall::simulation::kernel::is_active()) return tensorcall::simulation::allocate(size);
  void* const memory = std::malloc(size);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

void operator delete(void* memory) noexcept { tensorcall::simulation::release(memory); }
void operator delete(void* memory, std::size_t /*size*/) noexcept { tensorcall::simulation::release(memory); }
