// The CUDA stream that the core orders a thread's tensors on, which is PyTorch's current one.
#pragma once

namespace tensorcall::python {

// On any thread, without the GIL. Null is the default stream, as it is until PyTorch has started CUDA.
// Throws DeviceError.
void* current_stream(int index);

}  // namespace tensorcall::python
