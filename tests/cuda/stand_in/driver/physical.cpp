#include "physical.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include "addresses.h"
#include "capture.h"
#include "counts.h"
#include "handles.h"

namespace stand_in {
namespace {

using Physicals = Handles<CUmemGenericAllocationHandle, std::unique_ptr<Physical>>;

// Follows the bytes in the file, and tells an importer what they are.
struct Label {
  std::uint64_t machine;
  std::int64_t gpu;
  std::int64_t position;
};

struct Garbage {
  std::vector<unsigned char> granule = std::vector<unsigned char>(kGranularity, kGarbage);
};

void append(const Physical& memory, const void* data, std::size_t size) {
  require(::write(memory.file, data, size) == static_cast<ssize_t>(size), CUDA_ERROR_OUT_OF_MEMORY);
}

int gpu_in(const CUmemAllocationProp& properties) {
  require(properties.type == CU_MEM_ALLOCATION_TYPE_PINNED &&
              properties.location.type == CU_MEM_LOCATION_TYPE_DEVICE && !properties.win32HandleMetaData,
          CUDA_ERROR_INVALID_VALUE, "the properties do not describe pinned memory on a device");
  return gpu_of(properties.location.id);
}

void require_descriptors(CUmemAllocationHandleType type) {
  require(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && machine().has_descriptors,
          CUDA_ERROR_NOT_SUPPORTED);
}

std::shared_ptr<Charge> join_exported(int file) {
  struct stat status = {};
  Label label{};
  const bool labelled = ::fstat(file, &status) == 0 && status.st_size % kGranularity == sizeof label &&
                        ::pread(file, &label, sizeof label, status.st_size - sizeof label) == sizeof label;
  require(labelled && label.machine == machine().id, CUDA_ERROR_INVALID_VALUE);
  const bool visible = std::count(machine().visible.begin(), machine().visible.end(), label.gpu) != 0;
  require(visible || machine().has_peer_access, CUDA_ERROR_INVALID_DEVICE);
  return Charge::join(static_cast<int>(label.gpu), status.st_size - sizeof label, label.position);
}

}  // namespace

Physical::Physical(int file) : file(file) { require(file >= 0, CUDA_ERROR_OPERATING_SYSTEM); }

Physical::~Physical() { ::close(file); }

const Physical& physical_of(CUmemGenericAllocationHandle handle) { return *immortal<Physicals>()[handle]; }

void begin_vmm_call() {
  require(machine().has_vmm, CUDA_ERROR_NOT_SUPPORTED);
  refuse_if_unsafe();
}

extern "C" {

CUresult cuMemGetAllocationGranularity(std::size_t* granularity, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags /*option*/) {
  return enter([&] {
    require(machine().has_vmm, CUDA_ERROR_NOT_SUPPORTED);
    gpu_in(*properties);
    *granularity = kGranularity;
  });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, std::size_t size,
                     const CUmemAllocationProp* properties, unsigned long long flags) {
  return enter([&] {
    begin_vmm_call();
    const int gpu = gpu_in(*properties);
    require(machine().can_create, CUDA_ERROR_INVALID_VALUE);
    require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags must be 0");
    require(size > 0 && size % kGranularity == 0, CUDA_ERROR_INVALID_VALUE,
            "the size is not a multiple of the granularity");
    auto memory = std::make_unique<Physical>(::memfd_create("stand-in-gpu", MFD_CLOEXEC));
    memory->exportable = properties->requestedHandleTypes != CU_MEM_HANDLE_TYPE_NONE;
    if (memory->exportable) require_descriptors(properties->requestedHandleTypes);
    memory->charge = Charge::make(gpu, size, memory->exportable);
    for (std::size_t filled = 0; filled < size; filled += kGranularity) {
      append(*memory, immortal<Garbage>().granule.data(), kGranularity);
    }
    const Label label{machine().id, gpu, memory->charge->position};
    append(*memory, &label, sizeof label);
    *handle = immortal<Physicals>().add(std::move(memory));
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return enter([&] {
    begin_vmm_call();
    immortal<Physicals>().remove(handle);
  });
}

CUresult cuMemExportToShareableHandle(void* shareable, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
  return enter([&] {
    begin_vmm_call();
    require_descriptors(type);
    require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags must be 0");
    const Physical& memory = physical_of(handle);
    require(memory.exportable, CUDA_ERROR_INVALID_VALUE, "the memory was not created here as exportable");
    const int file = ::fcntl(memory.file, F_DUPFD_CLOEXEC, 0);
    require(file >= 0, CUDA_ERROR_OPERATING_SYSTEM);
    *static_cast<int*>(shareable) = file;
    ++counts.exports;
  });
}

// The descriptor is passed in place of the pointer `os`, and stays the caller's.
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* os,
                                        CUmemAllocationHandleType type) {
  return enter([&] {
    begin_vmm_call();
    require_descriptors(type);
    require(machine().has_import, CUDA_ERROR_NOT_SUPPORTED);
    const auto file = static_cast<int>(reinterpret_cast<std::intptr_t>(os));
    auto charge = join_exported(file);
    auto memory = std::make_unique<Physical>(::fcntl(file, F_DUPFD_CLOEXEC, 0));
    memory->charge = std::move(charge);
    *handle = immortal<Physicals>().add(std::move(memory));
    ++counts.imports;
  });
}

}  // extern "C"
}  // namespace stand_in
