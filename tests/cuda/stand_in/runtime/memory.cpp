#include "runtime.h"

namespace stand_in {
namespace {

// The runtime's callers rely on freeing to wait for the device, which the stand-in driver does not promise.
CUresult synchronize_owner(const void* pointer) {
  CUcontext owner = nullptr;
  const CUresult found = cuPointerGetAttribute(&owner, CU_POINTER_ATTRIBUTE_CONTEXT, address_of(pointer));
  if (!owner) return found;
  cuCtxPushCurrent(owner);
  const CUresult result = cuCtxSynchronize();
  cuCtxPopCurrent(&owner);
  return result;
}

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** pointer, size_t size) {
  return with_context([&] {
    CUdeviceptr address = 0;
    const CUresult result = size == 0 ? CUDA_SUCCESS : cuMemAlloc(&address, size);
    *pointer = reinterpret_cast<void*>(address);
    return result;
  });
}

cudaError_t cudaFree(void* pointer) {
  return with_context([&] {
    synchronize_owner(pointer);
    return cuMemFree(address_of(pointer));
  });
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned flags) {
  *pointer = nullptr;
  return with_context([&] { return size == 0 ? CUDA_SUCCESS : cuMemHostAlloc(pointer, size, flags); });
}

cudaError_t cudaFreeHost(void* pointer) {
  return with_context([&] {
    synchronize_owner(pointer);
    return cuMemFreeHost(pointer);
  });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return with_context([&] { return cuMemGetInfo(free, total); });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {.type = cudaMemoryTypeUnregistered, .device = cudaInvalidDeviceId};
  return with_driver([&] {
    CUmemorytype type{};
    if (cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address_of(pointer)) != CUDA_SUCCESS) {
      return CUDA_SUCCESS;
    }
    attributes->type = type == CU_MEMORYTYPE_HOST ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->devicePointer = const_cast<void*>(pointer);
    if (type == CU_MEMORYTYPE_HOST) attributes->hostPointer = attributes->devicePointer;
    return cuPointerGetAttribute(&attributes->device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                 address_of(pointer));
  });
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind /*kind*/) {
  return with_context([&] { return cuMemcpy(address_of(to), address_of(from), size); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return with_context([&] {
    switch (kind) {
      case cudaMemcpyHostToDevice:
        return cuMemcpyHtoDAsync(address_of(to), from, size, stream);
      case cudaMemcpyDeviceToHost:
        return cuMemcpyDtoHAsync(to, address_of(from), size, stream);
      case cudaMemcpyDeviceToDevice:
        return cuMemcpyDtoDAsync(address_of(to), address_of(from), size, stream);
      default:
        return cuMemcpyAsync(address_of(to), address_of(from), size, stream);
    }
  });
}

cudaError_t cudaMemcpyPeerAsync(void* to, int /*to_device*/, const void* from, int /*from_device*/,
                                size_t size, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  return with_context([&] { return cuMemsetD8Async(address_of(to), value, size, stream); });
}

}  // extern "C"
}  // namespace stand_in
