#include "transport/cuda/protocol/route.h"

#include <algorithm>
#include <mutex>
#include <set>

#include <fmt/core.h>

namespace tensorcall::transport::cuda {
namespace {

// The GPUs that the program has chosen to use. A context that was made for an arrival says nothing of that.
class GpusInUse {
 public:
  static GpusInUse& instance() {
    static auto& in_use = *new GpusInUse;
    return in_use;
  }

  std::vector<Gpu*> list() {
    const std::lock_guard lock(mutex_);
    std::vector<Gpu*> used;
    for (Gpu* gpu : gpus()) {
      if (gpu->has_context() && !opened_for_arrivals_.contains(gpu)) used.push_back(gpu);
    }
    return used;
  }

  // Creates the GPU's context, if it has none.
  void open_for_arrivals(Gpu& gpu) {
    if (const std::lock_guard lock(mutex_); !gpu.has_context()) opened_for_arrivals_.insert(&gpu);
    gpu.uploads();
  }

 private:
  std::mutex mutex_;
  std::set<Gpu*> opened_for_arrivals_;
};

// Under torchrun each rank sees all GPUs, and by convention uses cuda:LOCAL_RANK. Null if this one seems not
// to.
Gpu* gpu_of_local_rank(const PeerConfig& config, const std::vector<Gpu*>& used, const Gpu* senders) {
  const std::span<Gpu* const> all = gpus();
  if (config.local_rank < 0 || config.local_rank >= std::ssize(all) || config.local_world_size == 1)
    return nullptr;
  Gpu* own = all[config.local_rank];
  if (!used.empty() && !own->has_context()) return nullptr;
  const bool may_have_several = config.local_world_size < std::ssize(all);
  return may_have_several && std::count(used.begin(), used.end(), senders) != 0 ? nullptr : own;
}

// Indices mean nothing across processes, so they are the last resort.
Gpu& choose_target(const Probe& probe, const PeerConfig& config) {
  if (config.receive_on) return gpu_at(config.receive_on->index);
  if (probe.target >= 0) return gpu_at(probe.target);
  for (const auto& [here, there] : config.device_map) {
    if (there == probe.source) return gpu_at(here);
  }
  const std::span<Gpu* const> all = gpus();
  const auto same = std::find_if(all.begin(), all.end(), [&](Gpu* gpu) { return gpu->uuid() == probe.uuid; });
  Gpu* senders = same != all.end() ? *same : nullptr;
  const std::vector<Gpu*> used = GpusInUse::instance().list();
  if (Gpu* own = gpu_of_local_rank(config, used, senders)) return *own;
  if (senders != nullptr && (senders->has_context() || used.size() != 1)) return *senders;
  if (used.size() == 1) return *used.front();
  return gpu_at(probe.source < std::ssize(all) ? probe.source : 0);
}

}  // namespace

Route find_route(const Probe& probe, Block* block, const PeerConfig& config) {
  if (config.receives_on_cpu()) return {.reach = Reach::host};
  Route route;
  try {
    route.target = &choose_target(probe, config);
    // Here, where that holds up nothing else.
    GpusInUse::instance().open_for_arrivals(*route.target);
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
