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

cudaError_t cudaMalloc(void** ptr, size_t size) {
  return with_context([&] {
    CUdeviceptr address = 0;
    const CUresult result = size == 0 ? CUDA_SUCCESS : cuMemAlloc(&address, size);
    *ptr = reinterpret_cast<void*>(address);
    return result;
  });
}

cudaError_t cudaFree(void* ptr) {
  return with_context([&] {
    synchronize_owner(ptr);
    return cuMemFree(address_of(ptr));
  });
}

cudaError_t cudaHostAlloc(void** host, size_t size, unsigned flags) {
  *host = nullptr;
  return with_context([&] { return size == 0 ? CUDA_SUCCESS : cuMemHostAlloc(host, size, flags); });
}

cudaError_t cudaFreeHost(void* ptr) {
  return with_context([&] {
    synchronize_owner(ptr);
    return cuMemFreeHost(ptr);
  });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return with_context([&] { return cuMemGetInfo(free, total); });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* ptr) {
  *attributes = {.type = cudaMemoryTypeUnregistered, .device = cudaInvalidDeviceId};
  return with_driver([&] {
    CUmemorytype type{};
    if (cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address_of(ptr)) != CUDA_SUCCESS) {
      return CUDA_SUCCESS;
    }
    attributes->type = type == CU_MEMORYTYPE_HOST ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->devicePointer = const_cast<void*>(ptr);
    if (type == CU_MEMORYTYPE_HOST) attributes->hostPointer = attributes->devicePointer;
    return cuPointerGetAttribute(&attributes->device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address_of(ptr));
  });
}

cudaError_t cudaMemcpy(void* dst, const void* src, size_t count, cudaMemcpyKind /*kind*/) {
  return with_context([&] { return cuMemcpy(address_of(dst), address_of(src), count); });
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return with_context([&] {
    switch (kind) {
      case cudaMemcpyHostToDevice:
        return cuMemcpyHtoDAsync(address_of(dst), src, count, stream);
      case cudaMemcpyDeviceToHost:
        return cuMemcpyDtoHAsync(dst, address_of(src), count, stream);
      case cudaMemcpyDeviceToDevice:
        return cuMemcpyDtoDAsync(address_of(dst), address_of(src), count, stream);
      default:
        return cuMemcpyAsync(address_of(dst), address_of(src), count, stream);
    }
  });
}

cudaError_t cudaMemcpyPeerAsync(void* dst, int /*to_device*/, const void* src, int /*from_device*/,
                                size_t count, cudaStream_t stream) {
  return cudaMemcpyAsync(dst, src, count, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void* ptr, int value, size_t count, cudaStream_t stream) {
  return with_context([&] { return cuMemsetD8Async(address_of(ptr), value, count, stream); });
}

}  // extern "C"
}  // namespace stand_in
