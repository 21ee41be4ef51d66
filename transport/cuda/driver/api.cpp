#include "transport/cuda/driver/api.h"

#include <dlfcn.h>

#include <fmt/core.h>

#include "transport/cuda/gpu.h"

namespace tensorcall::transport::cuda {
namespace {

[[noreturn]] void fail(const Api& loaded, CUresult result, std::string_view action) {
  const char* name = nullptr;
  const char* text = nullptr;
  if (loaded.cuGetErrorName(result, &name) != CUDA_SUCCESS ||
      loaded.cuGetErrorString(result, &text) != CUDA_SUCCESS) {
    throw DeviceError(fmt::format("cannot {}: CUDA error {}", action, static_cast<int>(result)));
  }
  const std::string message = fmt::format("cannot {}: {} ({})", action, text, name);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) throw OutOfMemory(message);
  throw DeviceError(message);
}

void* find(void* library, const char* name) {
  if (void* function = ::dlsym(library, name)) return function;
  throw DeviceError(fmt::format("the CUDA driver has no {}: install one for CUDA 11.4 or later", name));
}

Api load() {
  void* library = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw DeviceError(fmt::format("cannot load the CUDA driver: {}", ::dlerror()));
  Api loaded{};
#define TENSORCALL_QUOTE(name) #name
#define TENSORCALL_FIND(function) \
  loaded.function = reinterpret_cast<decltype(loaded.function)>(find(library, TENSORCALL_QUOTE(function)));
  TENSORCALL_CUDA_FUNCTIONS(TENSORCALL_FIND)
  if (const CUresult result = loaded.cuInit(0); result != CUDA_SUCCESS) fail(loaded, result, "start CUDA");
  return loaded;
}

}  // namespace

const Api& api() {
  static const Api kLoaded = load();
  if (kLoaded.lineage.forked())
    throw DeviceError("a forked child cannot use CUDA once its parent has: start it with spawn instead");
  return kLoaded;
}

void check(CUresult result, std::string_view action) {
  if (result != CUDA_SUCCESS) fail(api(), result, action);
}

}  // namespace tensorcall::transport::cuda
