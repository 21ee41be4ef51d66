// The CUDA stream that the core orders a thread's tensors on, which is PyTorch's current one.
#pragma once

#include <optional>
#include <span>

#include "core/device/device_parts.h"
#include "python/native/gil.h"

namespace tensorcall::python {

// On any thread. One that holds the GIL keeps it, so that no other thread runs meanwhile. Null is the default
// stream, as it is until PyTorch has started CUDA. Throws DeviceError.
void* current_stream(int index);

// Queues copies within one GPU, and uploads to it. That may wait for it, so this lets go of the GIL. Throws
// DeviceError.
void copy_all(int index, std::span<const core::DeviceCopy> copies, void* stream,
              std::span<const core::DeviceCopy> uploads = {});

// A scope in which the current stream is another library's stream instead, if one is given, on every GPU.
class ForeignStream {
 public:
  explicit ForeignStream(std::optional<void*> stream) noexcept;
  ForeignStream(const ForeignStream&) = delete;
  ForeignStream& operator=(const ForeignStream&) = delete;
  ~ForeignStream();

 private:
  const std::optional<void*> outer_;
};

void bind_streams(nb::module_& module);

}  // namespace tensorcall::python
