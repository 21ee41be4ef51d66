// Makes a view with gaps compact on its GPU. It uses only copies, so the library needs no kernels.
#pragma once

#include <tensorcall/tensor.h>

#include "transport/cuda/gpu.h"

namespace tensorcall::transport::cuda {

// Queues the copies that put the elements at `out` in row-major order. The view must have some.
void gather(const detail::TensorBody& view, std::byte* out, Gpu& gpu, Stream stream);

}  // namespace tensorcall::transport::cuda
