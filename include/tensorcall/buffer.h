// A range of bytes on a device, and whatever keeps it alive. Copies of a Buffer share the bytes.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include <tensorcall/detail/export.h>
#include <tensorcall/detail/ref.h>

namespace tensorcall {

// Where memory is: on the CPU, or on one of the GPUs.
struct Device {
  enum class Type : std::uint8_t { cpu = 0, cuda = 1 };

  Type type = Type::cpu;
  std::int16_t index = 0;

  static constexpr Device cpu() noexcept { return {}; }
  // The index counts the GPUs that this process sees.
  static constexpr Device cuda(int index = 0) noexcept {
    return {Type::cuda, static_cast<std::int16_t>(index)};
  }

  bool is_cpu() const noexcept { return type == Type::cpu; }
  bool operator==(const Device&) const = default;
};

class Buffer;

namespace detail {

// The owner of a Buffer's bytes.
class TENSORCALL_API Storage : public Counted {
 public:
  // False if something outside the library may still reach the bytes.
  virtual bool can_be_given() const noexcept { return true; }
  // Null unless this is the storage of what `share` returned: then that of the tensor that is shared.
  virtual Storage* shared() const noexcept { return nullptr; }
  // True if the bytes came by `share`, and writing to them is a fault.
  virtual bool is_read_only() const noexcept { return false; }
  // True if the bytes are on their way from a GPU to an allocator of the receiver's.
  virtual bool is_in_transit() const noexcept { return false; }
  // The bytes of `part`, which lies in this storage, such that no other process sees what is written to them.
  // Memory that is shared with one is mapped copy-on-write.
  virtual Buffer privately(const Buffer& part);

  // The bytes will not change, so a message need not copy them. Mark it before a second thread can see it.
  void mark_stable() noexcept { is_stable_ = true; }
  bool is_stable() const noexcept { return is_stable_; }
  // Whether this is a LentMemory. Every received buffer is asked, so it is no virtual call.
  bool is_lent_memory() const noexcept { return is_lent_memory_; }

  // `give` offers the bytes. The one transport that takes the offer may hand them over without a copy.
  // Relaxed: the flag guards no other data, and only has to be taken once.
  void offer() noexcept { offered_.store(true, std::memory_order_relaxed); }
  bool offered() const noexcept { return offered_.load(std::memory_order_relaxed); }
  bool take_offer() noexcept { return offered() && offered_.exchange(false, std::memory_order_relaxed); }

 protected:
  void mark_as_lent_memory() noexcept { is_lent_memory_ = true; }

 private:
  std::atomic<bool> offered_{false};
  bool is_stable_ = false;
  bool is_lent_memory_ = false;
};

}  // namespace detail

class TENSORCALL_API Buffer {
 public:
  // The alignment of the memory from `allocate`, and of every received tensor.
  static constexpr std::size_t kAlignment = 64;

  Buffer() = default;
  Buffer(const void* data, std::size_t size, detail::Ref<detail::Storage> storage,
         Device device = {}) noexcept
      : data_(static_cast<std::byte*>(const_cast<void*>(data))),
        size_(size),
        storage_(std::move(storage)),
        device_(device) {}

  // Returns new host memory, which is not initialised.
  static Buffer allocate(std::size_t size);
  // Returns a copy of the bytes in new host memory.
  static Buffer copy_of(std::span<const std::byte> bytes);
  // Borrows memory that the caller keeps alive.
  static Buffer view(const void* data, std::size_t size, Device device = {}) noexcept {
    return {data, size, {}, device};
  }
  // Holds `owner` for as long as the memory is in use.
  static Buffer adopt(const void* data, std::size_t size, std::shared_ptr<const void> owner,
                      Device device = {});

  std::byte* data() const noexcept { return data_; }
  std::size_t size() const noexcept { return size_; }
  std::span<std::byte> bytes() const noexcept { return {data_, size_}; }
  Device device() const noexcept { return device_; }
  // Whether it borrows its memory, and so does not keep it alive.
  bool is_view() const noexcept { return !storage_ && size_ != 0; }
  // Whether `share` made this, so that a transport may let the receiver map it.
  bool is_shared() const noexcept { return storage_ && storage_->shared() != nullptr; }
  detail::Storage* storage() const noexcept { return storage_.get(); }
  detail::Ref<detail::Storage> take_storage() && noexcept { return std::move(storage_); }

  // Part of this buffer, with the same owner. Throws UsageError if it does not fit.
  Buffer slice(std::size_t offset, std::size_t size) const;

 private:
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
  detail::Ref<detail::Storage> storage_;
  Device device_;
};

}  // namespace tensorcall
