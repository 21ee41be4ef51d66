// GPU memory for a connection that moves it itself.
#pragma once

#include <memory>

#include "transport/bulk/wire.h"
#include "transport/cuda/gpu.h"

namespace tensorcall::transport::cuda {

// Its storage is a DeviceBytes, which keeps `owner`. No stream may have work on it.
Buffer direct_buffer(Gpu& gpu, std::byte* data, std::size_t size, std::shared_ptr<const void> owner);

// Returns whether the connection can move GPU memory now. It is then ready to get some of that GPU's.
bool prepare_carrier(const Wire& wire, Gpu& gpu);

}  // namespace tensorcall::transport::cuda
