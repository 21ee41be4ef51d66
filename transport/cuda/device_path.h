// The bulk path of frames with device buffers, which go by CUDA IPC or through pinned memory.
#pragma once

#include <memory>

#include "transport/bulk/bulk_routes.h"
#include "transport/cuda/protocol/peer_config.h"

namespace tensorcall::transport::cuda {

// A frame's head must not start with kNoteMark, and its device buffers must be staged.
BulkRoute device_route(std::shared_ptr<const PeerConfig> config);

}  // namespace tensorcall::transport::cuda
