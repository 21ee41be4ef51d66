// The CUDA driver's functions, looked up at run time, so that one binary runs with and without a GPU.
// Thread-safe.
#pragma once

#include <cuda.h>

#include <string_view>

#include "core/os/fork.h"

// cuda.h renames some of these, as in cuMemAlloc_v2. The member and its symbol both get the new name.
// clang-format off
#define TENSORCALL_CUDA_FUNCTIONS(X)                                                                          \
  X(cuInit) X(cuGetErrorName) X(cuGetErrorString)                                                             \
  X(cuDeviceGetCount) X(cuDeviceGet) X(cuDeviceGetUuid_v2) X(cuDeviceGetAttribute)                            \
  X(cuDeviceTotalMem) X(cuDeviceCanAccessPeer) X(cuCtxSynchronize)                                            \
  X(cuDevicePrimaryCtxRetain) X(cuDevicePrimaryCtxGetState) X(cuCtxPushCurrent) X(cuCtxPopCurrent)            \
  X(cuStreamCreate) X(cuStreamIsCapturing) X(cuStreamWaitEvent) X(cuThreadExchangeStreamCaptureMode)          \
  X(cuEventCreate) X(cuEventRecord) X(cuEventQuery) X(cuEventSynchronize)                                     \
  X(cuMemcpyAsync) X(cuMemcpyHtoDAsync) X(cuMemcpy2DAsync)                                                    \
  X(cuModuleLoadData) X(cuModuleGetFunction) X(cuLaunchKernel)                                                \
  X(cuMemAlloc) X(cuMemFree) X(cuMemHostAlloc) X(cuMemFreeHost) X(cuMemGetInfo)                               \
  X(cuMemGetAllocationGranularity) X(cuMemCreate) X(cuMemRelease) X(cuMemAddressReserve) X(cuMemAddressFree)  \
  X(cuMemMap) X(cuMemUnmap) X(cuMemSetAccess)                                                                 \
  X(cuMemExportToShareableHandle) X(cuMemImportFromShareableHandle)
// clang-format on

namespace tensorcall::transport::cuda {

struct Api {
#define TENSORCALL_DECLARE(function) decltype(&::function) function;  // NOLINT(bugprone-macro-parentheses)
  TENSORCALL_CUDA_FUNCTIONS(TENSORCALL_DECLARE)
#undef TENSORCALL_DECLARE

  const core::Lineage lineage;
};

// The first call loads and initialises the driver. Throws DeviceError if it cannot, and in a child that was
// forked after that.
const Api& api();

// Throws a DeviceError that reads "cannot <action>: <reason>".
void check(CUresult result, std::string_view action);

inline CUdeviceptr on_device(const std::byte* address) noexcept {
  return reinterpret_cast<CUdeviceptr>(address);
}

}  // namespace tensorcall::transport::cuda
