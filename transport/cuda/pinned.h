// Chunks of pinned host memory, which a GPU copies to and from at full speed and without the host's help.
// The process keeps as many as it has needed at once. Thread-safe.
#pragma once

#include <tensorcall/buffer.h>

#include "transport/cuda/gpu.h"

namespace tensorcall::transport::cuda {

// What a connection moves in one turn.
inline constexpr std::size_t kChunkBytes = std::size_t{1} << 20;

// `size` is at most kChunkBytes. Every GPU can use the result.
Buffer allocate_pinned(Gpu& gpu, std::size_t size);
bool is_pinned(const Buffer& buffer) noexcept;

}  // namespace tensorcall::transport::cuda
