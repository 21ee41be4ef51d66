// A received tensor as an object of the library that it came from. Needs the GIL.
#pragma once

#include <cstdint>
#include <vector>

#include <tensorcall/value.h>

#include "core/device/device_parts.h"
#include "python/native/gil.h"

namespace tensorcall::python {

// For the tensors of one message, which must outlive it. A CUDA tensor that was neither given nor shared is
// copied into memory from that library's own allocator.
class Landing {
 public:
  // `kind` is the receiver's.
  explicit Landing(std::uint8_t kind) noexcept : kind_(kind) {}

  // Nothing may use the result before `finish`.
  nb::object land(const Value& tensor);
  // Queues the copies that are outstanding, all at once.
  void finish() {
    if (!targets_.empty()) queue_copies();
  }

 private:
  nb::object land_in_torch(const Value& tensor, core::InTransit& transit);
  nb::object make_room_for(const detail::TensorBody& body, core::InTransit& transit);
  void queue_copies();

  const std::uint8_t kind_;
  // They are all for one stream of one GPU.
  std::vector<core::DeviceCopy> copies_, uploads_;
  int gpu_ = 0;
  void* stream_ = nullptr;
  // What they write to, which a message may drop before it is whole.
  std::vector<nb::object> targets_;
  nb::object room_for_;
};

// A PyTorch tensor or NumPy array of the memory as it lies, which is ready on the current stream.
nb::object view_of(const Value& tensor, std::uint8_t kind);

void bind_landing(nb::module_& module);

}  // namespace tensorcall::python
