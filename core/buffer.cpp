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

struct SmallStorage final : detail::Storage {
  static constexpr std::size_t kCapacity = 256;

  std::byte room[kCapacity + Buffer::kAlignment];
};

// The bytes follow the object in one allocation.
class HeapStorage final : public detail::Storage {
 public:
  struct Trailing {
    std::size_t size;
  };

  static void* operator new(std::size_t own_size, Trailing trailing) {
    if (trailing.size > std::numeric_limits<std::size_t>::max() / 2) throw std::bad_alloc();
    return ::operator new(own_size + Buffer::kAlignment + trailing.size);
  }
  static void operator delete(void* memory) {
    ::operator delete(memory);
  }  // NOLINT(misc-new-delete-overloads)

  std::byte* room() noexcept { return reinterpret_cast<std::byte*>(this + 1); }
};

class AdoptedStorage final : public detail::Storage {
 public:
  explicit AdoptedStorage(std::shared_ptr<const void> owner) : owner_(std::move(owner)) {}

  bool can_be_given() const noexcept override { return false; }

 private:
  std::shared_ptr<const void> owner_;
};

}  // namespace

void detail::Counted::destroy() const noexcept { delete this; }

Buffer detail::Storage::privately(const Buffer& part) { return part; }

Buffer Buffer::allocate(std::size_t size) {
  if (size <= SmallStorage::kCapacity) {
    auto* storage = new SmallStorage;
    return {aligned(storage->room), size, detail::Ref<detail::Storage>::adopt(storage)};
  }
  auto* storage = new (HeapStorage::Trailing{size}) HeapStorage;
  return {aligned(storage->room()), size, detail::Ref<detail::Storage>::adopt(storage)};
}

Buffer Buffer::copy_of(std::span<const std::byte> bytes) {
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
