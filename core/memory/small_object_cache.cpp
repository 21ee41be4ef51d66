#include <array>
#include <new>
#include <utility>

#include <tensorcall/detail/recycled.h>

namespace tensorcall::detail {
namespace {

constexpr std::size_t kStep = 64;
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
// Reuse would hide a use after free.
constexpr unsigned kBlocksPerShelf = 0;
#else
constexpr unsigned kBlocksPerShelf = 256;
#endif

struct Shelf {
  struct Block {
    Block* next;
  };

  Block* first = nullptr;
  // Zero until the thread has a Cleaner, and again once that has run.
  unsigned room = 0;
};

// Trivially destructible, so that reaching it needs no check and it stays usable while the thread exits.
thread_local constinit std::array<Shelf, 8> shelves;
thread_local constinit bool has_cleaner = false;

struct Cleaner {
  Cleaner() {
    for (Shelf& shelf : shelves) shelf.room = kBlocksPerShelf;
  }
  ~Cleaner() {
    for (Shelf& shelf : shelves) {
      while (shelf.first != nullptr) ::operator delete(std::exchange(shelf.first, shelf.first->next));
      shelf.room = 0;
    }
  }
};

// In a shared library, each mention of a thread-local is a call, which the compiler would sooner repeat than
// keep the address.
Shelf& shelf_at(std::size_t index) noexcept {
  Shelf* shelf = &shelves[index];
  asm("" : "+r"(shelf));
  return *shelf;
}

[[gnu::noinline]] void* fresh_block(std::size_t index) {
  if (!std::exchange(has_cleaner, true)) {
    thread_local const Cleaner cleaner;
  }
  return ::operator new((index + 1) * kStep);
}

}  // namespace

void* Recycled::operator new(std::size_t size) {
  const std::size_t index = (size - 1) / kStep;
  if (index >= shelves.size()) return ::operator new(size);
  Shelf& shelf = shelf_at(index);
  if (shelf.first == nullptr) return fresh_block(index);
  ++shelf.room;
  return std::exchange(shelf.first, shelf.first->next);
}

void Recycled::operator delete(void* block, std::size_t size) noexcept {
  const std::size_t index = (size - 1) / kStep;
  if (index >= shelves.size()) return ::operator delete(block);
  Shelf& shelf = shelf_at(index);
  if (shelf.room == 0) return ::operator delete(block);
  --shelf.room;
  shelf.first = ::new (block) Shelf::Block{shelf.first};
}

}  // namespace tensorcall::detail
