// How busy the GPUs are, by NVIDIA's management library, which is loaded on first use. It creates no CUDA
// context. Thread-safe.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "transport/cuda/gpu.h"

namespace tensorcall::transport::cuda {

// Of the whole device, whoever uses it.
struct GpuLoad {
  // As nvidia-smi counts, whatever CUDA_VISIBLE_DEVICES says.
  int index = 0;
  std::string name;
  // A partitioned GPU does not tell.
  std::optional<int> percent;
  std::uint64_t used_bytes = 0;
  std::uint64_t total_bytes = 0;
};

// Of those that list this process. If none does, as in a container with its own process ids, of all. Empty
// without the library.
std::vector<GpuLoad> gpu_loads();
std::optional<GpuLoad> load_of(const Uuid& uuid);

}  // namespace tensorcall::transport::cuda
