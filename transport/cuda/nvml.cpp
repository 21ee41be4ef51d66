#include "transport/cuda/nvml.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace tensorcall::transport::cuda {
namespace {

// The few types of nvml.h, which comes only with the Toolkit.
using NvmlDevice = void*;
struct NvmlRates {
  unsigned gpu, memory;
};
struct NvmlMemory {
  unsigned long long total, free, used;
};
struct NvmlProcess {
  unsigned pid;
  unsigned long long used;
  unsigned gpu_instance, compute_instance;
};

template <class... Args>
bool call_in(void* library, const char* name, Args... args) {
  void* function = library != nullptr ? ::dlsym(library, name) : nullptr;
  return function != nullptr && reinterpret_cast<int (*)(Args...)>(function)(args...) == 0;
}

// Returns whether it has succeeded.
template <class... Args>
bool nvml(const char* name, Args... args) {
  static void* const kLibrary = [] {
    void* library = ::dlopen("libnvidia-ml.so.1", RTLD_LAZY | RTLD_LOCAL);
    return call_in(library, "nvmlInit_v2") ? library : nullptr;
  }();
  return call_in(kLibrary, name, args...);
}

GpuLoad read_load(NvmlDevice device) {
  unsigned index = 0;
  std::array<char, 96> name{};
  NvmlMemory memory{};
  NvmlRates rates{};
  nvml("nvmlDeviceGetIndex", device, &index);
  nvml("nvmlDeviceGetName", device, name.data(), static_cast<unsigned>(name.size()));
  nvml("nvmlDeviceGetMemoryInfo", device, &memory);
  const bool has_rates = nvml("nvmlDeviceGetUtilizationRates", device, &rates);
  return {static_cast<int>(index), name.data(),
          has_rates ? std::optional(static_cast<int>(rates.gpu)) : std::nullopt, memory.used, memory.total};
}

bool lists_this_process(NvmlDevice device) {
  std::array<NvmlProcess, 128> processes{};
  auto count = static_cast<unsigned>(processes.size());
  return nvml("nvmlDeviceGetComputeRunningProcesses_v3", device, &count, processes.data()) &&
         std::ranges::count(processes, static_cast<unsigned>(::getpid()), &NvmlProcess::pid) != 0;
}

}  // namespace

std::vector<GpuLoad> gpu_loads() {
  std::vector<NvmlDevice> all;
  std::vector<NvmlDevice> own;
  unsigned count = 0;
  nvml("nvmlDeviceGetCount_v2", &count);
  for (unsigned index = 0; index != count; ++index) {
    NvmlDevice device = nullptr;
    if (!nvml("nvmlDeviceGetHandleByIndex_v2", index, &device)) continue;
    all.push_back(device);
    if (lists_this_process(device)) own.push_back(device);
  }
  std::vector<GpuLoad> loads;
  for (NvmlDevice device : own.empty() ? all : own) loads.push_back(read_load(device));
  return loads;
}

// CUDA gives a partition's own UUID, and does not say that it is one.
std::optional<GpuLoad> load_of(const Uuid& uuid) {
  std::string digits = fmt::format("{:02x}", fmt::join(uuid, ""));
  for (const std::size_t place : {8, 13, 18, 23}) digits.insert(place, 1, '-');
  for (const char* kind : {"GPU", "MIG"}) {
    NvmlDevice device = nullptr;
    if (nvml("nvmlDeviceGetHandleByUUID", fmt::format("{}-{}", kind, digits).c_str(), &device))
      return read_load(device);
  }
  return std::nullopt;
}

}  // namespace tensorcall::transport::cuda
