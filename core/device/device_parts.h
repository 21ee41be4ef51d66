// How a frame's buffers on a GPU pass between the codec and the transports, neither of which may know the
// other. The host never reads such a buffer.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>

#include <tensorcall/frame.h>
#include <tensorcall/tensor.h>

namespace tensorcall::core {

// What the sender of a frame needs of its device buffers.
enum class Staging : std::uint8_t {
  // It goes on at once, and what it queues next may change or free them.
  at_once,
  // It leaves them alone until the frame is handed back, detached or cancelled, or is staged again `at_once`.
  while_sender_waits,
  // As `at_once`, for a frame that is not sent itself. Copies of it are staged later, from any thread.
  for_reuse,
};

inline bool is_on_device(const Frame::Part& part) noexcept { return !part.buffer.device().is_cpu(); }

inline bool has_device_parts(const Frame& frame) noexcept {
  return !frame.parts.empty() && std::any_of(frame.parts.begin(), frame.parts.end(), is_on_device);
}

struct DeviceCopy {
  std::byte* to;
  const std::byte* from;
  std::size_t size;
};

// From the codec: the storage of a buffer that stands for the elements of a view with gaps, in row-major
// order.
struct Ungathered final : detail::Storage {
  explicit Ungathered(const detail::TensorBody& view)
      : tensor(detail::Ref<const detail::TensorBody>::to(view)) {}

  const detail::Ref<const detail::TensorBody> tensor;
};

// To the codec: the storage of all the device buffers of a received frame, which have no address yet.
class Arriving : public detail::Storage {
 public:
  // Replaces them with memory that is ready on this thread's current streams. Throws DeviceError, or
  // SerializationError if the bytes were corrupted.
  virtual void land(Frame& frame) = 0;
};

// To a receiver that copies CUDA tensors into an allocator of its own: the storage of a landed buffer that
// was neither given nor shared. The buffer is in host memory if its GPU was short of room.
class InTransit : public detail::Storage {
 public:
  // Null unless the buffer's storage is one. Every received tensor is asked, so it is no dynamic_cast.
  static InTransit* of(const Buffer& buffer) noexcept {
    Storage* storage = buffer.storage();
    return storage != nullptr && storage->is_in_transit() ? static_cast<InTransit*>(storage) : nullptr;
  }
  bool is_in_transit() const noexcept final { return true; }

  // Where the copy belongs.
  virtual Device destination() const noexcept = 0;
  // Whether the buffer lies on that very GPU.
  virtual bool is_at_destination() const noexcept = 0;
  // Where ordinary host memory has the same bytes as `data` in the buffer, or null. A copy from there is
  // quicker if another process uses the GPU.
  virtual const std::byte* twin_on_host(const std::byte* data) const noexcept = 0;
  // Makes the buffer ready on a stream of that GPU, and keeps it for the work that is there when it is
  // dropped. Calls must not overlap. Throws DeviceError.
  virtual void use_on(void* stream) = 0;
  // Calls `copy`, whose allocations then cannot spoil a graph that another thread is capturing.
  virtual void beside_captures(const std::function<void()>& copy) const = 0;
};

// The time for which a CudaStreamScope vouches that its stream exists. Thread-safe.
class StreamLifetime {
 public:
  // That of this thread's outermost scope for the stream. Null for the default stream, or if there is none.
  static std::shared_ptr<StreamLifetime> of(int index, void* stream);

  // Calls `use`, during which the scope cannot end, or returns false if it has ended.
  template <class Use>
  bool unless_ended(Use use) {
    const std::lock_guard lock(mutex_);
    if (!has_ended_) use();
    return !has_ended_;
  }

  void end() noexcept {
    const std::lock_guard lock(mutex_);
    has_ended_ = true;
  }

 private:
  std::mutex mutex_;
  bool has_ended_ = false;
};

}  // namespace tensorcall::core
