// What the agent has settled about CUDA tensors between itself and one peer. Never changed once it is made.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include <tensorcall/buffer.h>

#include "transport/cuda/memory/pool.h"
#include "transport/cuda/memory/streams.h"
#include "transport/cuda/protocol/path_counters.h"

namespace tensorcall::transport::cuda {

struct PeerConfig {
  bool receives_on_cpu() const noexcept { return receive_on && receive_on->is_cpu(); }

  bool allows_ipc = true;
  bool checksums = false;
  std::optional<Device> receive_on;
  // The launcher's, or -1.
  int local_rank = -1;
  int local_world_size = -1;
  // Whether buffers land as core::InTransit.
  bool copies_out = false;
  // From the GPUs here to the peer's.
  std::map<int, int> device_map;

  std::shared_ptr<Pool> pool;
  FindStream find_stream;
  std::shared_ptr<PathCounters> counters;
  // Runs work that is too slow for a connection's own calls, on another thread.
  std::function<void(std::function<void()>)> run_elsewhere;
};

}  // namespace tensorcall::transport::cuda
