#include "transport/cuda/route.h"

#include <algorithm>

#include <fmt/core.h>

namespace tensorcall::transport::cuda {
namespace {

// Indices mean nothing across processes, so they are the last resort.
Gpu& choose_target(const Probe& probe, const Pairing& pairing) {
  if (pairing.receive_on) return gpu_at(pairing.receive_on->index);
  if (probe.target >= 0) return gpu_at(probe.target);
  for (const auto& [here, there] : pairing.device_map) {
    if (there == probe.source) return gpu_at(here);
  }
  const std::span<Gpu* const> all = gpus();
  for (Gpu* gpu : all) {
    if (gpu->uuid() == probe.uuid) return *gpu;
  }
  const auto is_used = [](const Gpu* gpu) { return gpu->has_context(); };
  if (std::count_if(all.begin(), all.end(), is_used) == 1)
    return **std::find_if(all.begin(), all.end(), is_used);
  return gpu_at(probe.source < std::ssize(all) ? probe.source : 0);
}

}  // namespace

Route find_route(const Probe& probe, Block* block, const Pairing& pairing) {
  if (pairing.receives_on_cpu()) return {.reach = Reach::host};
  Route route;
  try {
    route.target = &choose_target(probe, pairing);
    // Creates the context, while that holds up nothing else.
    route.target->uploads();
  } catch (const DeviceError& error) {
    return {.reason =
                fmt::format("the receiver has no GPU for a CUDA tensor: {}. It gets CPU tensors instead if "
                            "it sets receive_cuda_on to the CPU",
                            error.what())};
  }
  route.reach = Reach::host;
  if (block == nullptr) return route;
  try {
    block->address(*route.target, probe.access);
    route.reach = route.target->uuid() == probe.uuid ? Reach::same_gpu : Reach::other_gpu;
  } catch (const OutOfMemory& error) {
    return {.reason = fmt::format("the receiver {}", error.what())};
  } catch (const DeviceError& error) {
    route.reason = fmt::format("the peer {}", error.what());
  }
  return route;
}

}  // namespace tensorcall::transport::cuda
