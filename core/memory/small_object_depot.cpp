#include "core/memory/small_object_depot.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <new>
#include <span>
#include <utility>

#include "core/memory/idle_budget.h"

namespace tensorcall::core::small_object_depot {
namespace {

struct Batch {
  std::array<void*, kBatchSize> blocks;
  bool is_recent = true;
};

// Whoever empties a slot owns its batch. The count only spares a search that would fail.
struct Slots {
  static constexpr int kMost = 512;

  bool add(Batch* batch) noexcept {
    for (std::atomic<Batch*>& slot : batches) {
      Batch* empty = nullptr;
      if (slot.load() != nullptr || !slot.compare_exchange_strong(empty, batch)) continue;
      ++count;
      return true;
    }
    return false;
  }

  // Null if the slot is empty.
  Batch* remove(std::size_t at) noexcept {
    Batch* batch = batches[at].load() != nullptr ? batches[at].exchange(nullptr) : nullptr;
    if (batch != nullptr) --count;
    return batch;
  }

  std::array<std::atomic<Batch*>, kMost> batches{};
  std::atomic<int> count{0};
};

constinit std::array<Slots, kSizeClasses> by_size;
constinit std::atomic<int> users{0};

std::size_t batch_bytes(std::size_t size_class) noexcept { return kBatchSize * block_size(size_class); }

void free_blocks(std::span<void* const> blocks) noexcept {
  for (void* block : blocks) ::operator delete(block);
}

void free_batch(std::size_t size_class, Batch* batch) noexcept {
  idle_budget::refund(batch_bytes(size_class));
  free_blocks(batch->blocks);
  delete batch;
}

void free_idle(bool keep_recent) noexcept {
  for (std::size_t size_class = 0; size_class != kSizeClasses; ++size_class) {
    Slots& slots = by_size[size_class];
    for (std::size_t at = 0; at != Slots::kMost; ++at) {
      // A batch that is kept goes into the first empty slot, and so is not seen again.
      Batch* batch = slots.remove(at);
      if (batch != nullptr && !(keep_recent && std::exchange(batch->is_recent, false) && slots.add(batch)))
        free_batch(size_class, batch);
    }
  }
}

}  // namespace

void put(std::size_t size_class, void* const* blocks) noexcept {
  Batch* batch = users != 0 && by_size[size_class].count < Slots::kMost ? new (std::nothrow) Batch : nullptr;
  if (batch == nullptr || !idle_budget::charge(batch_bytes(size_class))) {
    delete batch;
    return free_blocks({blocks, kBatchSize});
  }
  std::copy_n(blocks, kBatchSize, batch->blocks.begin());
  if (!by_size[size_class].add(batch)) free_batch(size_class, batch);
}

// From the last slot, whose blocks were freed last and are the likeliest to be in the cache.
bool take(std::size_t size_class, void** blocks) noexcept {
  Slots& slots = by_size[size_class];
  for (std::size_t at = Slots::kMost; at-- != 0 && slots.count > 0;) {
    const Batch* batch = slots.remove(at);
    if (batch == nullptr) continue;
    idle_budget::refund(batch_bytes(size_class));
    std::ranges::copy(batch->blocks, blocks);
    delete batch;
    return true;
  }
  return false;
}

void add_user() noexcept { ++users; }

void remove_user() noexcept {
  if (--users == 0) free_idle(false);
}

void trim() noexcept { free_idle(true); }

std::size_t idle_bytes() noexcept {
  std::size_t total = 0;
  for (std::size_t size_class = 0; size_class != kSizeClasses; ++size_class)
    total += std::max(by_size[size_class].count.load(), 0) * batch_bytes(size_class);
  return total;
}

}  // namespace tensorcall::core::small_object_depot
