// One member of a test's group, in this process or another, and the functions that it serves.
#pragma once

#include <array>
#include <optional>

#include "tests/cuda/gpu.h"

namespace tensorcall::test {

// The options that tests vary. Its bytes are sent to other processes.
struct Settings {
  // TCP is always allowed.
  bool shm = true;
  bool cuda_ipc = true;
  bool checksums = false;
  std::optional<Device> receive_cuda_on;
  // A GPU here, and the GPU of each peer that it maps to.
  std::optional<std::array<int, 2>> device_map;
  Limits limits;
  std::uint64_t credit_bytes = Options().credit_bytes;
};

struct Seat {
  int rank = 0;
  int world_size = 0;
  int port = 0;
  Settings settings;
};

// How a rank's "make" sends its tensor.
enum class Handover : std::uint8_t { copy, give, share };

// A tensor from `allocate` with the elements of a CPU tensor.
Tensor allocated(Agent& agent, const Tensor& host, int index = 0);

class Rank {
 public:
  explicit Rank(const Seat& seat);
  Rank(const Rank&) = delete;
  Rank& operator=(const Rank&) = delete;

  Agent& agent() { return agent_; }

 private:
  void serve_tensors();
  void serve_streams();
  void serve_facts();

  UserMemory memory_;
  std::vector<Tensor> kept_;
  std::mutex mutex_;
  std::optional<Stall> stall_;
  Agent agent_;
};

}  // namespace tensorcall::test
