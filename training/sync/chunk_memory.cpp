#include "training/sync/chunk_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>
#include <new>

namespace tensorcall::training {
namespace {

constexpr std::size_t kMappingSize = 64 << 20;
constexpr std::size_t kHugePage = 2 << 20;

}  // namespace

class ChunkMemory::Pages final : public detail::Storage {
 public:
  Pages(std::shared_ptr<ChunkMemory> owner, std::size_t size)
      : owner_(std::move(owner)), data_(owner_->take(size)), size_(size) {}
  ~Pages() override { owner_->give_back(data_, size_); }

  std::byte* data() const noexcept { return data_; }

 private:
  const std::shared_ptr<ChunkMemory> owner_;
  std::byte* const data_;
  const std::size_t size_;
};

ChunkMemory::~ChunkMemory() {
  for (void* mapping : mappings_) ::munmap(mapping, kMappingSize);
}

Buffer ChunkMemory::allocate(std::size_t size) {
  const auto page = static_cast<std::size_t>(::getpagesize());
  // Rounding to pages then wastes at most an eighth.
  if (size < 8 * page) return Buffer::allocate(size);
  auto pages = detail::make_ref<Pages>(shared_from_this(), (size + page - 1) / page * page);
  const std::byte* const data = pages->data();
  return {data, size, std::move(pages)};
}

Buffer ChunkMemory::copy_of(std::span<const std::byte> bytes) {
  Buffer copy = allocate(bytes.size());
  std::memcpy(copy.data(), bytes.data(), bytes.size());
  return copy;
}

// The pages of one version's deltas stay, since the next version's are about to need them.
void ChunkMemory::give_back(std::byte* data, std::size_t size) {
  const std::lock_guard lock(mutex_);
  used_bytes_ -= size;
  if (resident_bytes_ + size <= used_bytes_ / 24) {
    resident_bytes_ += size;
    resident_.emplace(size, data);
  } else {
    ::madvise(data, size, MADV_DONTNEED);
    returned_.emplace(size, data);
  }
}

std::byte* ChunkMemory::take(std::size_t size) {
  const std::lock_guard lock(mutex_);
  used_bytes_ += size;
  if (const auto found = resident_.find(size); found != resident_.end()) {
    resident_bytes_ -= size;
    return resident_.extract(found).mapped();
  }
  if (const auto found = returned_.find(size); found != returned_.end())
    return returned_.extract(found).mapped();
  if (untouched_.size() < size) {
    mappings_.reserve(mappings_.size() + 1);
    void* const mapping =
        ::mmap(nullptr, kMappingSize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) throw std::bad_alloc();
    mappings_.push_back(mapping);
    ::madvise(mapping, kMappingSize, MADV_HUGEPAGE);
    untouched_ = std::span(static_cast<std::byte*>(mapping), kMappingSize)
                     .subspan(-reinterpret_cast<std::uintptr_t>(mapping) % kHugePage);
  }
  return std::exchange(untouched_, untouched_.subspan(size)).data();
}

}  // namespace tensorcall::training
