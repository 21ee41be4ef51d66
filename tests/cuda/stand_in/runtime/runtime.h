// A stand-in for the part of the CUDA runtime that PyTorch needs to move tensors, over the stand-in driver.
// It is preloaded, since PyTorch finds its own runtime by RPATH. What it lacks falls to that one, and fails.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <functional>

namespace stand_in {

inline constexpr auto kNoKernels = CUDA_ERROR_NO_BINARY_FOR_GPU;

// Keeps an error for cudaGetLastError. The runtime numbers its errors as the driver does.
cudaError_t report(CUresult result);

// These start the driver, and report what `call` returns. The second also gives the thread a context.
cudaError_t with_driver(const std::function<CUresult()>& call);
cudaError_t with_context(const std::function<CUresult()>& call);

inline CUdeviceptr address_of(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

}  // namespace stand_in
