// Parts of a model's tensors that pass from one process to another in one buffer. Both sides add the same
// boxes in the same order, and so agree on where each lies. One thread at a time.
#pragma once

#include <cstddef>

#include <tensorcall/detail/accelerator.h>

#include "training/sync/box.h"

namespace tensorcall::training {

// A publisher fills one while its receiver empties the other.
inline constexpr std::size_t kWindows = 2;
inline constexpr std::size_t kLargestWindow = 256 << 20;

inline constexpr int kOnHost = -1;
// Equal for tensors that one batch of copies can take.
inline int device_number(const Tensor& tensor) noexcept {
  return tensor.device().is_cpu() ? kOnHost : tensor.device().index;
}

class Window {
 public:
  // All tensors must be on one device.
  void add(std::size_t tensor, const Box& box, DType dtype);

  std::size_t size() const noexcept { return batch_.size; }
  // What that would be after adding the box.
  std::size_t size_with(const Box& box, DType dtype) const noexcept;

  // These three need at least one box. The first says where the buffer should lie.
  Device device_for(const TensorDict& model) const;
  // Both return when the device has finished.
  void pack(const TensorDict& model, const Tensor& buffer);
  void unpack(const Tensor& buffer, const TensorDict& model);

 private:
  bool is_on_host(const TensorDict& model) const noexcept;

  detail::Accelerator::Batch batch_;
};

}  // namespace tensorcall::training
