#include <algorithm>
#include <array>
#include <new>
#include <utility>

#include <tensorcall/detail/recycled.h>

#include "core/memory/small_object_depot.h"

namespace tensorcall::detail {
namespace {

namespace depot = core::small_object_depot;

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
// Reuse would hide a use after free.
constexpr bool kReusesBlocks = false;
#else
constexpr bool kReusesBlocks = true;
#endif

// A thread's free blocks of one size class. It is both empty and full until the thread first allocates one,
// and again once the thread exits.
struct BlockStack {
  static constexpr std::size_t kCapacity = 2 * depot::kBatchSize;

  void** bottom() const noexcept { return end == nullptr ? nullptr : end - kCapacity; }

  void** top = nullptr;
  // The blocks below this came from the depot, and have probably left the processor's cache.
  void** cold_end = nullptr;
  void** end = nullptr;
};

// Trivially destructible, so that reaching them needs no check and they stay usable while the thread exits.
thread_local constinit std::array<BlockStack, depot::kSizeClasses> stacks;
thread_local constinit bool is_exiting = false;

struct FreeStacksAtExit {
  ~FreeStacksAtExit() {
    is_exiting = true;
    for (BlockStack& stack : stacks) {
      std::for_each(stack.bottom(), stack.top, [](void* block) { ::operator delete(block); });
      delete[] std::exchange(stack, {}).bottom();
    }
  }
};

// In a shared library, each mention of a thread-local is a call, which the compiler would sooner repeat than
// keep the address.
BlockStack& stack_of(std::size_t size_class) noexcept {
  BlockStack* stack = &stacks[size_class];
  asm("" : "+r"(stack));
  return *stack;
}

// Lets the next few cold blocks be used, and prefetches the few after those.
[[gnu::noinline]] void* allocate_cold(BlockStack& stack, std::size_t size_class) {
  constexpr std::ptrdiff_t kWindow = 8;
  const std::size_t size = depot::block_size(size_class);
  if (kReusesBlocks && stack.end == nullptr && !is_exiting) {
    thread_local const FreeStacksAtExit at_exit;
    stack.top = stack.cold_end = new void*[BlockStack::kCapacity];
    stack.end = stack.top + BlockStack::kCapacity;
  }
  void** const bottom = stack.bottom();
  void** unfetched_end = stack.top;
  if (stack.top == bottom) {
    if (bottom == nullptr || !depot::take(size_class, bottom)) return ::operator new(size);
    unfetched_end = stack.top += depot::kBatchSize;
  } else {
    unfetched_end -= std::min(kWindow, stack.top - bottom);
  }
  stack.cold_end = stack.top - std::min(kWindow, stack.top - bottom);
  void** const next_cold_end = stack.cold_end - std::min(kWindow, stack.cold_end - bottom);
  for (void** block = unfetched_end; block != next_cold_end; --block) {
    for (std::size_t at = 0; at != size; at += depot::kSizeStep)
      __builtin_prefetch(static_cast<char*>(block[-1]) + at, 1);
  }
  return *--stack.top;
}

// The older half goes, so that the order in which blocks were freed is kept.
[[gnu::noinline]] void free_when_full(BlockStack& stack, std::size_t size_class, void* block) noexcept {
  if (stack.end == nullptr) return ::operator delete(block);
  stack.cold_end = stack.bottom();
  depot::put(size_class, stack.bottom());
  stack.top = std::copy(stack.bottom() + depot::kBatchSize, stack.end, stack.bottom());
  *stack.top++ = block;
}

}  // namespace

[[gnu::hot]] void* Recycled::operator new(std::size_t size) {
  const std::size_t size_class = (size - 1) / depot::kSizeStep;
  if (size_class >= depot::kSizeClasses) return ::operator new(size);
  BlockStack& stack = stack_of(size_class);
  return stack.top == stack.cold_end ? allocate_cold(stack, size_class) : *--stack.top;
}

[[gnu::hot]] void Recycled::operator delete(void* block, std::size_t size) noexcept {
  const std::size_t size_class = (size - 1) / depot::kSizeStep;
  if (size_class >= depot::kSizeClasses) return ::operator delete(block);
  BlockStack& stack = stack_of(size_class);
  if (stack.top == stack.end) return free_when_full(stack, size_class, block);
  *stack.top++ = block;
}

}  // namespace tensorcall::detail
