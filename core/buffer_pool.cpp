#include "core/buffer_pool.h"

#include <algorithm>
#include <bit>
#include <mutex>
#include <unordered_map>
#include <vector>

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

}  // namespace

std::size_t size_class(std::size_t size) noexcept {
  return round_up(size, std::max(std::bit_floor(size) / 4, Mapping::kPage));
}

struct BufferPool::Shelf {
  struct Block {
    Buffer memory;
    bool stale = false;
  };

  std::mutex mutex;
  std::unordered_map<std::size_t, std::vector<Block>> by_size;
  std::size_t idle_bytes = 0;
  bool closed = false;
};

class BufferPool::Loan final : public detail::Storage {
 public:
  Loan(std::shared_ptr<Shelf> shelf, Buffer block) : shelf_(std::move(shelf)), block_(std::move(block)) {}

  ~Loan() override {
    const std::lock_guard lock(shelf_->mutex);
    const std::size_t size = block_.size();
    if (shelf_->closed || shelf_->idle_bytes + size > kMaxIdleBytes) return;
    shelf_->by_size[size].push_back({std::move(block_)});
    shelf_->idle_bytes += size;
  }

 private:
  std::shared_ptr<Shelf> shelf_;
  Buffer block_;
};

BufferPool::BufferPool() : shelf_(std::make_shared<Shelf>()) {}

void BufferPool::close() noexcept {
  const std::lock_guard lock(shelf_->mutex);
  shelf_->closed = true;
  shelf_->by_size.clear();
  shelf_->idle_bytes = 0;
}

Buffer BufferPool::allocate(std::size_t size) {
  if (size < kSmallestPooled) return Buffer::allocate(size);
  if (size > kMaxIdleBytes) return new_block(size);
  const std::size_t capacity = size_class(size);
  Buffer block;
  {
    const std::lock_guard lock(shelf_->mutex);
    // The block that was used last is the likeliest to be in a cache.
    if (auto& blocks = shelf_->by_size[capacity]; !blocks.empty()) {
      block = std::move(blocks.back().memory);
      blocks.pop_back();
      shelf_->idle_bytes -= capacity;
    }
  }
  if (block.data() == nullptr) block = new_block(capacity);
  const std::byte* data = block.data();
  return {data, size, detail::make_ref<Loan>(shelf_, std::move(block))};
}

void BufferPool::trim() {
  std::vector<Buffer> freed;
  const std::lock_guard lock(shelf_->mutex);
  for (auto& [size, blocks] : shelf_->by_size) {
    for (Shelf::Block& block : blocks) {
      if (!std::exchange(block.stale, true)) continue;
      shelf_->idle_bytes -= size;
      freed.push_back(std::exchange(block.memory, {}));
    }
    std::erase_if(blocks, [](const Shelf::Block& block) { return block.memory.data() == nullptr; });
  }
}

std::size_t BufferPool::idle_bytes() const {
  const std::lock_guard lock(shelf_->mutex);
  return shelf_->idle_bytes;
}

}  // namespace tensorcall::core
