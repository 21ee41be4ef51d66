// Every launch fails, except that of the kernel behind torch.cuda._sleep. The functions with underscores are
// those that nvcc's code calls, as the Toolkit's crt/host_runtime.h declares them.
#include <atomic>
#include <cstdint>
#include <cstring>

#include "../stand_in.h"
#include "runtime.h"

namespace stand_in {
namespace {

std::atomic<const void*> spin_kernel = nullptr;

cudaError_t launch(const void* kernel, void** arguments, cudaStream_t stream) {
  if (kernel != spin_kernel) return report(kNoKernels);
  const auto cycles = *static_cast<const std::int64_t*>(arguments[0]);
  return with_context([&] { return stand_in_cuda_spin(stream, cycles); });  // At 1 GHz.
}

}  // namespace

extern "C" {

// NOLINTBEGIN(readability-identifier-naming)
void __cudaRegisterFunction(void** /*binary*/, const char* kernel, char* /*code*/, const char* name, int,
                            uint3*, uint3*, dim3*, dim3*, int*) {
  if (std::strstr(name, "11spin_kernelEl")) spin_kernel = kernel;  // spin_kernel(int64_t), mangled.
}

cudaError_t __cudaGetKernel(cudaKernel_t* handle, const void* kernel) {
  *handle = static_cast<cudaKernel_t>(const_cast<void*>(kernel));
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(cudaKernel_t handle, dim3, dim3, void** arguments, size_t,
                               cudaStream_t stream) {
  return launch(handle, arguments, stream);
}
// NOLINTEND(readability-identifier-naming)

cudaError_t cudaLaunchKernel(const void* func, dim3, dim3, void** args, size_t, cudaStream_t stream) {
  return launch(func, args, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* configuration, const void* func, void** args) {
  return launch(func, args, configuration->stream);
}

}  // extern "C"
}  // namespace stand_in
