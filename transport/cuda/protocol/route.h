// Where the buffers from one of a peer's GPUs arrive, and how they can get there.
#pragma once

#include <string>

#include "transport/cuda/protocol/control_messages.h"
#include "transport/cuda/protocol/peer_config.h"

namespace tensorcall::transport::cuda {

struct Route {
  // Null is the CPU.
  Gpu* target = nullptr;
  Reach reach = Reach::none;
  // Why the reach is no better, in words for the sender.
  std::string reason;
};

// `block` is the probe's, or null. This may take seconds: it starts the driver and creates a context.
Route find_route(const Probe& probe, Block* block, const PeerConfig& config);

}  // namespace tensorcall::transport::cuda
