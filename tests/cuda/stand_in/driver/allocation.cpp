// Plain device memory, and pinned host memory.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "addresses.h"
#include "capture.h"

namespace stand_in {
namespace {

Region new_region(Region::Kind kind, std::size_t size) {
  Region region{.kind = kind, .size = size, .context = &current_context()};
  refuse_if_unsafe();
  require(size > 0, CUDA_ERROR_INVALID_VALUE, "the size is 0");
  if (kind == Region::Kind::allocated) {
    region.charge = Charge::make(region.context->gpu, size, false);
    // One byte more, so that the end of one allocation is never the start of another.
    region.addresses = std::make_unique<Pages>(size + 1, PROT_NONE);
  }
  region.storage = std::make_unique<Pages>(size, PROT_READ | PROT_WRITE);
  region.bytes = region.storage->data();
  region.start = (region.addresses ? region.addresses : region.storage)->address();
  // Even without peer access, the driver copies such memory between any two GPUs.
  region.access.fill(CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  std::memset(region.bytes, kGarbage, size);
  return region;
}

CUdeviceptr allocate(Region::Kind kind, std::size_t size) {
  Region region = new_region(kind, size);
  const CUdeviceptr start = region.start;
  add_region(std::move(region));
  return start;
}

// Freeing "may perform implicit synchronization". So the caller can neither rely on that nor escape it.
void release(Region::Kind kind, CUdeviceptr start) {
  if (start == 0) return;
  current_context();
  refuse_if_unsafe();
  const Region* region = region_at(start);
  require(region && region->kind == kind && region->start == start, CUDA_ERROR_INVALID_VALUE,
          "the pointer is not the start of an allocation of this kind");
  Context& context = *region->context;
  remove_region(start);
  synchronize(context);
}

// Memory that was imported from a GPU that is not visible has no ordinal.
int ordinal_of(const Region& region) {
  if (region.context) return region.context->device;
  const auto& visible = machine().visible;
  const auto found = std::find(visible.begin(), visible.end(), region.charge->gpu);
  return found == visible.end() ? CU_DEVICE_INVALID : static_cast<int>(found - visible.begin());
}

}  // namespace

extern "C" {

CUresult cuMemAlloc(CUdeviceptr* pointer, std::size_t size) {
  return enter([&] { *pointer = allocate(Region::Kind::allocated, size); });
}

CUresult cuMemFree(CUdeviceptr pointer) {
  return enter([&] { release(Region::Kind::allocated, pointer); });
}

CUresult cuMemHostAlloc(void** pp, std::size_t size, unsigned flags) {
  return enter([&] {
    constexpr unsigned kKnown =
        CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED;
    require((flags & ~kKnown) == 0, CUDA_ERROR_INVALID_VALUE, "unknown flags");
    *pp = reinterpret_cast<void*>(allocate(Region::Kind::pinned, size));
  });
}

CUresult cuMemFreeHost(void* pointer) {
  return enter([&] { release(Region::Kind::pinned, reinterpret_cast<CUdeviceptr>(pointer)); });
}

CUresult cuMemGetInfo(std::size_t* free, std::size_t* total) {
  return enter([&] {
    *free = free_memory(current_context().gpu);
    *total = machine().memory;
  });
}

CUresult cuPointerGetAttribute(void* data, CUpointer_attribute attribute, CUdeviceptr ptr) {
  return enter([&] {
    const Region* region = region_at(ptr);
    require(region != nullptr, CUDA_ERROR_INVALID_VALUE);
    const auto answer = [&](auto result) { *static_cast<decltype(result)*>(data) = result; };
    switch (attribute) {
      case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        return answer(region->kind == Region::Kind::pinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
      case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        return answer(ordinal_of(*region));
      case CU_POINTER_ATTRIBUTE_CONTEXT:
        return answer(region->context);
      default:
        throw Refusal{CUDA_ERROR_INVALID_VALUE, "the stand-in does not know this attribute"};
    }
  });
}

}  // extern "C"
}  // namespace stand_in
