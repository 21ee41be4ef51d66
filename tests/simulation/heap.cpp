// Gives a simulation the same addresses in every run, since containers that are keyed by pointers take their
// order from them. Freed memory is overwritten, so that a later use of it is likely to fail.
// AddressSanitizer is told which bytes are in use, since its own heap would make a seed's runs differ.
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <new>
#include <utility>

#include "tests/simulation/kernel.h"

namespace tensorcall::simulation {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr bool kSanitized = true;
#else
constexpr bool kSanitized = false;
#endif

// The sanitizer keeps the lower addresses for itself.
constexpr std::uintptr_t kHeapAddress = std::uintptr_t{1} << (kSanitized ? 45 : 37);
constexpr std::size_t kHeapSize = std::size_t{6} << 30;

// It comes before each block, whose size is a power of two. The sanitizer takes it for a gap between blocks,
// so the functions that read it are not checked.
struct alignas(std::max_align_t) Header {
  Header* next_free;
  int size_class;
  bool is_free;
};

std::byte* heap = nullptr;
std::size_t heap_used = 0;
std::array<Header*, 64> free_blocks{};

// Holds a freed block back for a while, so that the sanitizer still notices a late use of it. Returns the
// block whose time is over, if any.
Header* quarantine(Header* block) {
  static std::array<Header*, 100'000> waiting{};
  static std::size_t count = 0;
  return std::exchange(waiting[count++ % waiting.size()], block);
}

[[gnu::no_sanitize_address]] void* allocate(std::size_t size) {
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
    // This includes the header of the block that will follow.
    ASAN_POISON_MEMORY_REGION(block, 2 * sizeof(Header) + (std::size_t{1} << size_class));
  }
  block->size_class = size_class;
  block->is_free = false;
  ASAN_UNPOISON_MEMORY_REGION(block + 1, size);
  return block + 1;
}

[[gnu::no_sanitize_address]] void release(void* memory) {
  if (heap == nullptr || memory < heap || memory >= heap + kHeapSize) return std::free(memory);
  Header* const block = static_cast<Header*>(memory) - 1;
  if (block->is_free) std::abort();
  block->is_free = true;
  const std::size_t size = std::size_t{1} << block->size_class;
  ASAN_UNPOISON_MEMORY_REGION(memory, size);
  std::memset(memory, 0xdd, std::min<std::size_t>(size, 1024));
  ASAN_POISON_MEMORY_REGION(memory, size);
  if (Header* const reusable = kSanitized ? quarantine(block) : block) {
    reusable->next_free = free_blocks[reusable->size_class];
    free_blocks[reusable->size_class] = reusable;
  }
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

// libstdc++ would pass these on to the ones above, but the sanitizer has its own.
void* operator new(std::size_t size, const std::nothrow_t& /*tag*/) noexcept try {
  return operator new(size);
} catch (const std::bad_alloc&) {
  return nullptr;
}
void* operator new[](std::size_t size) { return operator new(size); }
void* operator new[](std::size_t size, const std::nothrow_t& tag) noexcept { return operator new(size, tag); }
void operator delete[](void* memory) noexcept { operator delete(memory); }
void operator delete[](void* memory, std::size_t /*size*/) noexcept { operator delete(memory); }
