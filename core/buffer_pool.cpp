#include "core/buffer_pool.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "core/fork.h"
#include "core/system.h"

namespace tensorcall::core {
namespace {

// The allocator reuses smaller blocks well enough.
constexpr std::size_t kSmallestPooled = std::size_t{16} << 10;
constexpr std::size_t kMaxIdleBytes = std::size_t{2} << 30;

Buffer new_block(std::size_t size) {
  // A mapping each for small blocks would run into the kernel's limit on their number.
  if (size < Mapping::kHugePage) return Buffer::allocate(size);
  const auto mapping = std::make_shared<Mapping>(Mapping::anonymous(size));
  return Buffer::adopt(mapping->data(), size, mapping);
}

// The allocator would keep the pages of a freed block for as long as any block above it is in use.
void return_pages(const Buffer& block) noexcept {
  const auto page = static_cast<std::size_t>(::getpagesize());
  const std::size_t lead = -reinterpret_cast<std::uintptr_t>(block.data()) % page;
  if (lead < block.size()) ::madvise(block.data() + lead, (block.size() - lead) / page * page, MADV_DONTNEED);
}

}  // namespace

std::size_t size_class(std::size_t size) noexcept {
  return round_up(size, std::max(std::bit_floor(size) / 4, Mapping::kPage));
}

struct BufferPool::Shelf {
  struct Block {
    Buffer memory;
    bool stale = false;
    Block* next = nullptr;
  };

  // Takes no lock: a forked child may find one held for ever, and Python frees tensors under the GIL.
  void hand_back(std::unique_ptr<Block> block) noexcept {
    if (lineage.forked()) return;
    const std::size_t size = block->memory.size();
    // Relaxed: the count guards no other data.
    if (idle_bytes.fetch_add(size, std::memory_order_relaxed) + size <= kMaxIdleBytes) {
      Block* const own = block.release();
      own->next = returned.load(std::memory_order_relaxed);
      while (own->next != &closed) {
        // Release and acquire: a holder's last access comes before the next one's first.
        if (returned.compare_exchange_weak(own->next, own, std::memory_order_release,
                                           std::memory_order_relaxed))
          return;
      }
      block.reset(own);
    }
    idle_bytes.fetch_sub(size, std::memory_order_relaxed);
  }

  // Under the lock. Sorts in what was handed back, and leaves `replacement` in its place.
  void collect(Block* replacement = nullptr) {
    if (returned.load(std::memory_order_relaxed) == &closed) return;
    Block* oldest = nullptr;
    for (Block* newest = returned.exchange(replacement, std::memory_order_acquire); newest != nullptr;) {
      Block* const block = std::exchange(newest, newest->next);
      block->next = std::exchange(oldest, block);
    }
    while (oldest != nullptr) {
      std::unique_ptr<Block> block(std::exchange(oldest, oldest->next));
      block->stale = false;
      by_size[block->memory.size()].push_back(std::move(block));
    }
  }

  const Lineage lineage;
  // A stack of blocks, or `&closed`. It is only ever emptied whole, so a reused address misleads nobody.
  std::atomic<Block*> returned{nullptr};
  Block closed;
  std::atomic<std::size_t> idle_bytes{0};

  std::mutex mutex;
  std::unordered_map<std::size_t, std::vector<std::unique_ptr<Block>>> by_size;
};

class BufferPool::Loan final : public detail::Storage {
 public:
  Loan(std::shared_ptr<Shelf> shelf, std::unique_ptr<Shelf::Block> block)
      : shelf_(std::move(shelf)), block_(std::move(block)) {}
  ~Loan() override { shelf_->hand_back(std::move(block_)); }

 private:
  std::shared_ptr<Shelf> shelf_;
  std::unique_ptr<Shelf::Block> block_;
};

BufferPool::BufferPool() : shelf_(std::make_shared<Shelf>()) {}

void BufferPool::close() noexcept {
  const std::lock_guard lock(shelf_->mutex);
  shelf_->collect(&shelf_->closed);
  for (const auto& [size, blocks] : shelf_->by_size) shelf_->idle_bytes -= size * blocks.size();
  shelf_->by_size.clear();
}

Buffer BufferPool::allocate(std::size_t size) {
  if (size < kSmallestPooled) return Buffer::allocate(size);
  if (size > kMaxIdleBytes) return new_block(size);
  const std::size_t capacity = size_class(size);
  std::unique_ptr<Shelf::Block> block;
  {
    const std::lock_guard lock(shelf_->mutex);
    shelf_->collect();
    // The block that was used last is the likeliest to be in a cache.
    if (auto& blocks = shelf_->by_size[capacity]; !blocks.empty()) {
      block = std::move(blocks.back());
      blocks.pop_back();
      shelf_->idle_bytes -= capacity;
    }
  }
  if (!block) block = std::make_unique<Shelf::Block>(Shelf::Block{new_block(capacity)});
  const std::byte* data = block->memory.data();
  return {data, size, detail::make_ref<Loan>(shelf_, std::move(block))};
}

void BufferPool::trim() {
  std::vector<std::unique_ptr<Shelf::Block>> freed;
  std::unique_lock lock(shelf_->mutex);
  shelf_->collect();
  for (auto& [size, blocks] : shelf_->by_size) {
    for (auto& block : blocks) {
      if (!std::exchange(block->stale, true)) continue;
      shelf_->idle_bytes -= size;
      freed.push_back(std::move(block));
    }
    std::erase(blocks, nullptr);
  }
  lock.unlock();
  for (const auto& block : freed) return_pages(block->memory);
}

std::size_t BufferPool::idle_bytes() const { return shelf_->idle_bytes; }

}  // namespace tensorcall::core
