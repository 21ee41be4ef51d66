// A thread's device is that of its current context, and 0 while it has none.
#include "runtime.h"

namespace stand_in {

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  return with_driver([&] { return cuDeviceGetCount(count); });
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return with_driver([&] {
    CUcontext context = nullptr;
    const CUresult result = cuCtxGetCurrent(&context);
    return context ? cuCtxGetDevice(device) : result;
  });
}

cudaError_t cudaSetDevice(int device) {
  return with_driver([&] {
    CUcontext context = nullptr;
    const CUresult result = cuDevicePrimaryCtxRetain(&context, device);
    return context ? cuCtxSetCurrent(context) : result;
  });
}

// An H100's figures, since PyTorch warns about a GPU that it has no kernels for.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  properties->major = 9;
  properties->multiProcessorCount = 132;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->maxThreadsPerBlock = 1024;
  properties->warpSize = 32;
  properties->unifiedAddressing = 1;
  for (int& size : properties->maxGridSize) size = 65535;
  return with_driver([&] {
    cuDeviceGetName(properties->name, sizeof properties->name, device);
    cuDeviceGetUuid(&properties->uuid, device);
    return cuDeviceTotalMem(&properties->totalGlobalMem, device);
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return with_driver(
      [&] { return cuDeviceGetAttribute(value, static_cast<CUdevice_attribute>(attribute), device); });
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return with_driver([&] { return cuDeviceCanAccessPeer(can, device, peer); });
}

// Only kernels would notice whether it is enabled.
cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned /*flags*/) {
  return with_context([&] {
    CUdevice device = 0;
    int can = 0;
    cuCtxGetDevice(&device);
    cuDeviceCanAccessPeer(&can, device, peer);
    return can ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
  });
}

cudaError_t cudaDeviceSynchronize() { return with_context(cuCtxSynchronize); }

}  // extern "C"
}  // namespace stand_in
