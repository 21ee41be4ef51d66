// How a connection that can move GPU memory itself meets the device path, which has the driver.
#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include <tensorcall/buffer.h>

namespace tensorcall::transport {

// The storage of a device buffer in a note. A connection uses it whenever it must go through the host after
// all. Both calls wait for the copy, and throw DeviceError.
class DeviceBytes : public detail::Storage {
 public:
  // Null for host memory.
  static const DeviceBytes* of(const Buffer& buffer) noexcept {
    return buffer.device().is_cpu() ? nullptr : static_cast<const DeviceBytes*>(buffer.storage());
  }

  virtual void download(std::span<std::byte> to, const std::byte* from) const = 0;
  virtual void upload(std::byte* to, std::span<const std::byte> from) const = 0;
};

// A device buffer in a note has a size in this range. A smaller one would not repay its rendezvous.
inline constexpr std::size_t kSmallestDeviceBytes = std::size_t{256} << 10;
inline constexpr std::size_t kLargestDeviceBytes = std::size_t{4} << 20;

// A second base of such a Connection, whose `send` always holds a frame with a device buffer. Calls never
// overlap with the connection's.
class DeviceCarrier {
 public:
  // Gets the head of a frame that has one buffer, and that buffer's size. Returns the GPU memory that the
  // buffer is to arrive in, or an empty buffer.
  using Place = std::function<Buffer(std::span<const std::byte>, std::size_t)>;
  // Runs work with a GPU's context current, and such that it cannot spoil a graph's capture. Throws
  // DeviceError.
  using InContext = std::function<void(const std::function<void()>&)>;

  // Whether it would send a device buffer as it is. That may change at any time, and it takes one all the
  // same.
  virtual bool carries_device_memory() const noexcept = 0;
  // Once, before `use_context`.
  virtual void place_with(Place place) = 0;
  // Before the first device buffer is sent or placed. The threads that call a connection have no context.
  virtual void use_context(InContext in_context) = 0;

 protected:
  ~DeviceCarrier() = default;
};

}  // namespace tensorcall::transport
