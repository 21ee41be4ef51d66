// The settings and counts of ucx_with_cuda.cpp, which exports them as `ucx_with_cuda`.
#pragma once

#include <atomic>
#include <cstdint>

struct UcxWithCuda {
  std::atomic<unsigned> minor_version;
  // How many more workers are told that they may use GPU memory.
  std::atomic<int> workers_with_cuda;
  std::atomic<bool> fails_to_send;
  std::atomic<bool> fails_to_receive;
  // While set, no receive into GPU memory ends.
  std::atomic<bool> stalls;
  // Bytes of GPU memory.
  std::atomic<std::int64_t> sent;
  std::atomic<std::int64_t> received;
};
