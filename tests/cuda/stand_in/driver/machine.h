// The pretend machine, as the environment describes it at cuInit. A "gpu" is the machine's number for a GPU,
// and a CUdevice is this process's, after CUDA_VISIBLE_DEVICES.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "entry.h"

namespace stand_in {

inline constexpr int kGpus = 2;
inline constexpr std::size_t kMaxPitch = 0x7fffffff;

struct Machine {
  std::uint64_t id = 0;
  std::vector<int> visible;
  std::size_t memory = 0;
  std::chrono::microseconds delay{};
  bool has_vmm = true;
  bool has_descriptors = true;
  bool has_import = true;
  bool has_peer_access = true;
  bool has_compiler = true;
  bool can_create = true;
  bool can_set_access = true;
  bool ignores_event_waits = false;
  bool ignores_event_queries = false;
};

void read_machine();
const Machine& machine();
int gpu_of(CUdevice device);

// Uniform, below `limit`.
std::uint64_t random_below(std::uint64_t limit);

}  // namespace stand_in
