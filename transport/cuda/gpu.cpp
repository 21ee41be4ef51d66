#include "transport/cuda/gpu.h"

#include <fmt/core.h>

namespace tensorcall::transport::cuda {

std::atomic<bool>& wants_rdma_blocks() noexcept {
  static std::atomic<bool> is_wanted{false};
  return is_wanted;
}

HostCopies& host_copies() noexcept {
  static constinit HostCopies copies;
  return copies;
}

Gpu& gpu_at(int index) {
  const std::span<Gpu* const> all = gpus();
  if (index >= 0 && index < std::ssize(all)) return *all[index];
  throw DeviceError(fmt::format("there is no cuda:{}: the process sees {} GPU{}", index, all.size(),
                                all.size() == 1 ? "" : "s"));
}

}  // namespace tensorcall::transport::cuda
