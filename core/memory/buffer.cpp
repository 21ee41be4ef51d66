#include <cstring>
#include <limits>
#include <new>

#include <fmt/core.h>

#include <tensorcall/buffer.h>
#include <tensorcall/error.h>

namespace tensorcall {
namespace {

// Bytes are aligned by hand, because the allocator's aligned path bypasses its per-thread cache.
std::byte* aligned(std::byte* room) noexcept {
  return room + (-reinterpret_cast<std::uintptr_t>(room) % Buffer::kAlignment);
}

// The bytes follow the object in one allocation.
class HeapStorage final : public detail::Storage {
 public:
  static HeapStorage* make(std::size_t size) {
    if (size > std::numeric_limits<std::size_t>::max() / 2) throw std::bad_alloc();
    const std::size_t block_size = sizeof(HeapStorage) + Buffer::kAlignment + size;
    return ::new (Recycled::operator new(block_size)) HeapStorage(block_size);
  }
  static void operator delete(HeapStorage* storage, std::destroying_delete_t) noexcept {
    const std::size_t block_size = storage->block_size_;
    storage->~HeapStorage();
    Recycled::operator delete(storage, block_size);
  }

  [[gnu::hot]] ~HeapStorage() override = default;

  std::byte* room() noexcept { return reinterpret_cast<std::byte*>(this + 1); }

 private:
  explicit HeapStorage(std::size_t block_size) noexcept : block_size_(block_size) {}

  const std::size_t block_size_;
};

class AdoptedStorage final : public detail::Storage {
 public:
  explicit AdoptedStorage(std::shared_ptr<const void> owner) : owner_(std::move(owner)) {}

  bool can_be_given() const noexcept override { return false; }

 private:
  std::shared_ptr<const void> owner_;
};

}  // namespace

[[gnu::hot]] void detail::Counted::destroy() const noexcept { delete this; }

Buffer detail::Storage::privately(const Buffer& part) { return part; }

[[gnu::hot]] Buffer Buffer::allocate(std::size_t size) {
  HeapStorage* storage = HeapStorage::make(size);
  return {aligned(storage->room()), size, detail::Ref<detail::Storage>::adopt(storage)};
}

[[gnu::hot]] Buffer Buffer::copy_of(std::span<const std::byte> bytes) {
  Buffer copy = allocate(bytes.size());
  if (!bytes.empty()) std::memcpy(copy.data(), bytes.data(), bytes.size());
  return copy;
}

Buffer Buffer::adopt(const void* data, std::size_t size, std::shared_ptr<const void> owner, Device device) {
  return {data, size, detail::make_ref<AdoptedStorage>(std::move(owner)), device};
}

Buffer Buffer::slice(std::size_t offset, std::size_t size) const {
  if (offset > size_ || size > size_ - offset) {
    throw UsageError(fmt::format("{} bytes at offset {} do not fit in a buffer of {}", size, offset, size_));
  }
  return {data_ + offset, size, storage_, device_};
}

}  // namespace tensorcall
