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
  ~Pages() override {
    ::madvise(data_, size_, MADV_DONTNEED);
    const std::lock_guard lock(owner_->mutex_);
    owner_->returned_.emplace(size_, data_);
  }

  std::byte* data() const noexcept { return data_; }

 private:
  const std::shared_ptr<ChunkMemory> owner_;
  std::byte* const data_;
  const std::size_t size_;
};

ChunkMemory::~ChunkMemory() {
  for (void* mapping : mappings_) ::munmap(mapping, kMappingSize);
}

Buffer ChunkMemory::copy_of(std::span<const std::byte> bytes) {
  const auto page = static_cast<std::size_t>(::getpagesize());
  // Rounding to pages then wastes at most an eighth.
  if (bytes.size() < 8 * page) return Buffer::copy_of(bytes);
  auto pages = detail::make_ref<Pages>(shared_from_this(), (bytes.size() + page - 1) / page * page);
  const void* const data = std::memcpy(pages->data(), bytes.data(), bytes.size());
  return {data, bytes.size(), std::move(pages)};
}

std::byte* ChunkMemory::take(std::size_t size) {
  const std::lock_guard lock(mutex_);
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
