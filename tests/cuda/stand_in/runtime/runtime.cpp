// Errors, versions, and the way to the driver.
#include "runtime.h"

#include <dlfcn.h>

#include <string>
#include <utility>

namespace stand_in {
namespace {

thread_local cudaError_t last_error = cudaSuccess;

CUresult not_supported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

cudaError_t report(CUresult result) {
  const auto error = static_cast<cudaError_t>(result);
  if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
  return error;
}

cudaError_t with_driver(const std::function<CUresult()>& call) {
  const CUresult started = cuInit(0);
  return report(started == CUDA_SUCCESS ? call() : started);
}

cudaError_t with_context(const std::function<CUresult()>& call) {
  return with_driver([&] {
    CUcontext context = nullptr;
    cuCtxGetCurrent(&context);
    if (!context) cudaSetDevice(0);
    return call();
  });
}

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaPeekAtLastError() { return last_error; }

const char* cudaGetErrorName(cudaError_t error) {
  const char* text = nullptr;
  cuGetErrorName(static_cast<CUresult>(error), &text);
  return text ? text : "cudaErrorUnknown";
}

const char* cudaGetErrorString(cudaError_t error) {
  if (static_cast<CUresult>(error) == kNoKernels) return "the stand-in for CUDA runs no kernels, only copies";
  const char* text = nullptr;
  cuGetErrorString(static_cast<CUresult>(error), &text);
  return text ? text : "a function was called that the stand-in for the CUDA runtime lacks";
}

cudaError_t cudaDriverGetVersion(int* version) { return report(cuDriverGetVersion(version)); }

// PyTorch asks for many functions at once, and insists on getting even those that it will not call.
cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** func, unsigned /*version*/,
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* status) {
  *func = ::dlsym(RTLD_DEFAULT, (std::string(symbol) + "_v2").c_str());
  if (!*func) *func = ::dlsym(RTLD_DEFAULT, symbol);
  if (!*func) *func = reinterpret_cast<void*>(&not_supported);
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

}  // extern "C"
}  // namespace stand_in
