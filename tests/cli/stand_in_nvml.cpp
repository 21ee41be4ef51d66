// As much of NVML as tensorcall asks, for a machine with two GPUs. Whoever asks runs on the second.
#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstdio>
#include <cstring>

namespace {

constexpr int kSuccess = 0;
constexpr int kInvalidArgument = 2;
constexpr std::array<unsigned, 2> kGpus = {0, 1};
using Device = const unsigned*;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int nvmlInit_v2() { return kSuccess; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = kGpus.size();
  return kSuccess;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device* device) {
  *device = &kGpus.at(index);
  return kSuccess;
}

// The stand-in driver's UUIDs end in the index. The second GPU is named as a MIG instance is.
int nvmlDeviceGetHandleByUUID(const char* uuid, Device* device) {
  unsigned index = 0;
  if (std::sscanf(uuid, "%*3s-%*8x-%*4x-%*4x-%*4x-%*10x%2x", &index) != 1) return kInvalidArgument;
  if (std::strncmp(uuid, index == 0 ? "GPU" : "MIG", 3) != 0) return kInvalidArgument;
  return nvmlDeviceGetHandleByIndex_v2(index, device);
}

int nvmlDeviceGetIndex(Device device, unsigned* index) {
  *index = *device;
  return kSuccess;
}

int nvmlDeviceGetName(Device device, char* name, unsigned size) {
  std::snprintf(name, size, "Stand-in %u", *device);
  return kSuccess;
}

// Total, free and used.
int nvmlDeviceGetMemoryInfo(Device /*device*/, std::array<std::uint64_t, 3>* memory) {
  *memory = {8'000'000'000, 6'000'000'000, 2'000'000'000};
  return kSuccess;
}

// Of the GPU, and of its memory.
int nvmlDeviceGetUtilizationRates(Device device, std::array<unsigned, 2>* rates) {
  *rates = {40 + *device, 7};
  return kSuccess;
}

// Each entry starts with the process.
int nvmlDeviceGetComputeRunningProcesses_v3(Device device, unsigned* count, unsigned* first) {
  *count = *device;
  if (*count != 0) *first = ::getpid();
  return kSuccess;
}
}
// NOLINTEND(readability-identifier-naming)
