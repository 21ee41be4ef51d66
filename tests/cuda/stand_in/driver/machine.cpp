#include "machine.h"

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <random>
#include <sstream>
#include <string>

namespace stand_in {
namespace {

std::string variable(const char* name, const char* fallback = "") {
  const char* value = std::getenv(name);
  return value ? value : fallback;
}

std::vector<std::string> words_of(std::string list) {
  std::replace(list.begin(), list.end(), ',', ' ');
  std::istringstream stream(list);
  std::vector<std::string> words;
  for (std::string word; stream >> word;) words.push_back(word);
  return words;
}

std::optional<std::size_t> number_in(const std::string& text) {
  std::size_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || *end != '\0') return std::nullopt;
  return number;
}

std::size_t number_variable(const char* name, const char* fallback) {
  const auto number = number_in(variable(name, fallback));
  insist(number.has_value(), (std::string(name) + " must be a whole number").c_str());
  return *number;
}

// As in CUDA, the first entry that names no GPU ends the list.
std::vector<int> visible_gpus() {
  std::vector<int> gpus;
  for (const auto& word : words_of(variable("CUDA_VISIBLE_DEVICES", "0,1"))) {
    const std::size_t gpu = number_in(word).value_or(kGpus);
    if (gpu >= kGpus) break;
    require(std::count(gpus.begin(), gpus.end(), gpu) == 0, CUDA_ERROR_INVALID_DEVICE,
            "CUDA_VISIBLE_DEVICES names a GPU twice");
    gpus.push_back(static_cast<int>(gpu));
  }
  require(!gpus.empty(), CUDA_ERROR_NO_DEVICE);
  return gpus;
}

int attribute_of(CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
      return machine().has_vmm;
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
      return machine().has_descriptors;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
      return 1;
    case CU_DEVICE_ATTRIBUTE_MAX_PITCH:
      return kMaxPitch;
    default:
      throw Refusal{CUDA_ERROR_INVALID_VALUE, "the stand-in does not know this attribute"};
  }
}

}  // namespace

void read_machine() {
  auto lacks = words_of(variable("STAND_IN_CUDA_LACKS"));
  auto ignores = words_of(variable("STAND_IN_CUDA_IGNORES"));
  immortal<Machine>() = {
      .id = std::hash<std::string>()(variable("STAND_IN_CUDA_MACHINE")),
      .visible = visible_gpus(),
      .memory = number_variable("STAND_IN_CUDA_MEMORY", "1073741824"),
      .delay = std::chrono::microseconds(number_variable("STAND_IN_CUDA_DELAY_US", "200")),
      .has_vmm = std::erase(lacks, "vmm") == 0,
      .has_descriptors = std::erase(lacks, "descriptors") == 0,
      .has_import = std::erase(lacks, "import") == 0,
      .has_peer_access = std::erase(lacks, "peer_access") == 0,
      .has_compiler = std::erase(lacks, "compiler") == 0,
      .can_create = std::erase(lacks, "create") == 0,
      .can_set_access = std::erase(lacks, "set_access") == 0,
      .ignores_event_waits = std::erase(ignores, "event_waits") != 0,
      .ignores_event_queries = std::erase(ignores, "event_queries") != 0,
  };
  insist(lacks.empty(),
         "STAND_IN_CUDA_LACKS takes vmm, descriptors, import, peer_access, compiler, create and set_access");
  insist(ignores.empty(), "STAND_IN_CUDA_IGNORES takes event_waits and event_queries");
}

const Machine& machine() { return immortal<Machine>(); }

int gpu_of(CUdevice device) {
  require(device >= 0 && device < std::ssize(machine().visible), CUDA_ERROR_INVALID_DEVICE);
  return machine().visible[device];
}

std::uint64_t random_below(std::uint64_t limit) {
  static std::mt19937_64 generator(std::random_device{}());
  return generator() % limit;
}

extern "C" {

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return enter([&] { *count = static_cast<int>(machine().visible.size()); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return enter([&] {
    gpu_of(ordinal);
    *device = ordinal;
  });
}

CUresult cuDeviceGetName(char* name, int len, CUdevice device) {
  return enter([&] { std::snprintf(name, len, "Stand-in GPU %d", gpu_of(device)); });
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  return enter([&] {
    // The GPUs of a machine differ only at the end, which finds those who compare less than all of it.
    *uuid = {};
    std::memcpy(uuid->bytes, &machine().id, sizeof machine().id);
    uuid->bytes[15] = static_cast<char>(gpu_of(device));
  });
}

CUresult cuDeviceTotalMem(std::size_t* bytes, CUdevice device) {
  return enter([&] {
    gpu_of(device);
    *bytes = machine().memory;
  });
}

CUresult cuDeviceGetAttribute(int* pi, CUdevice_attribute attribute, CUdevice device) {
  return enter([&] {
    gpu_of(device);
    *pi = attribute_of(attribute);
  });
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  return enter([&] { *can = gpu_of(device) != gpu_of(peer) && machine().has_peer_access; });
}

}  // extern "C"
}  // namespace stand_in
