// How a frame's buffers on a GPU pass between the codec and the transports, neither of which may know the
// other. The host never reads such a buffer.
#pragma once

#include <algorithm>
#include <utility>

#include <tensorcall/frame.h>
#include <tensorcall/tensor.h>

namespace tensorcall::core {

// What the sender of a frame needs of its device buffers.
enum class Staging : std::uint8_t {
  // It goes on at once, and what it queues next may change or free them.
  at_once,
  // It leaves them alone until the frame is handed back, detached or cancelled.
  while_sender_waits,
  // As `at_once`, for a frame that is not sent itself. Copies of it are staged later, from any thread.
  for_reuse,
};

inline bool is_on_device(const Frame::Part& part) noexcept { return !part.buffer.device().is_cpu(); }

inline bool has_device_parts(const Frame& frame) noexcept {
  return std::any_of(frame.parts.begin(), frame.parts.end(), is_on_device);
}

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

}  // namespace tensorcall::core
