#include "tests/cuda/gpu.h"

#include <dlfcn.h>

#include <array>
#include <bit>
#include <stdexcept>

namespace tensorcall::test {
namespace {

constexpr const char* kDriver = "libcuda.so.1";

void* load_driver() {
  void* library = ::dlopen(kDriver, RTLD_NOW);
  if (library == nullptr) throw std::runtime_error("no CUDA driver: run this through stand_in/with_driver");
  check_driver(reinterpret_cast<decltype(&cuInit)>(::dlsym(library, "cuInit"))(0), "cuInit");
  return library;
}

void* find_symbol(const char* name) {
  static void* const library = load_driver();
  return ::dlsym(library, name);
}

// Never released, as in a program that uses the CUDA runtime.
CUcontext primary_context(int index) {
  static std::mutex mutex;
  static std::map<int, CUcontext> contexts;
  const std::lock_guard lock(mutex);
  CUcontext& context = contexts[index];
  if (context == nullptr) {
    CUdevice device = 0;
    DRIVER(cuDeviceGet, &device, index);
    DRIVER(cuDevicePrimaryCtxRetain, &context, device);
  }
  return context;
}

CUstream new_stream() {
  const OnGpu gpu;
  CUstream stream = nullptr;
  DRIVER(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  return stream;
}

CUstream current_stream(int index) { return static_cast<CUstream>(CudaStreamScope::current(index)); }

}  // namespace

void* driver_symbol(const char* name) {
  void* symbol = find_symbol(name);
  if (symbol == nullptr) throw std::runtime_error(std::string("the driver has no ") + name);
  return symbol;
}

void check_driver(CUresult result, const char* name) {
  if (result != CUDA_SUCCESS)
    throw std::runtime_error(std::string(name) + " failed with CUresult " + std::to_string(result));
}

bool is_driver_loaded() { return ::dlopen(kDriver, RTLD_NOW | RTLD_NOLOAD) != nullptr; }

int gpu_count() {
  int count = 0;
  DRIVER(cuDeviceGetCount, &count);
  return count;
}

bool is_stand_in() { return find_symbol("stand_in_cuda_count") != nullptr; }

Int stand_in_count(const std::string& what) {
  using Count = std::uint64_t (*)(const char*);
  return static_cast<Int>(reinterpret_cast<Count>(driver_symbol("stand_in_cuda_count"))(what.c_str()));
}

OnGpu::OnGpu(int index) { DRIVER(cuCtxPushCurrent, primary_context(index)); }

OnGpu::~OnGpu() {
  CUcontext popped = nullptr;
  EXPECT_EQ(TRY_DRIVER(cuCtxPopCurrent, &popped), CUDA_SUCCESS);
}

CUstream handle_of(Stream stream) {
  static const std::array<CUstream, 3> streams{nullptr, new_stream(), new_stream()};
  return streams.at(static_cast<std::size_t>(stream));
}

Stall::Stall() : stream_(current_stream(0)) {
  const OnGpu gpu;
  const CUhostFn pass = [](void* gate) { static_cast<Gate*>(gate)->pass(); };
  DRIVER(cuLaunchHostFunc, stream_, pass, &gate_);
}

Stall::~Stall() {
  end();
  const OnGpu gpu;
  EXPECT_EQ(TRY_DRIVER(cuStreamSynchronize, stream_), CUDA_SUCCESS);
}

UserMemory::~UserMemory() {
  for (const auto& [index, address] : allocations_) {
    const OnGpu gpu(index);
    EXPECT_EQ(TRY_DRIVER(cuCtxSynchronize), CUDA_SUCCESS);
    EXPECT_EQ(TRY_DRIVER(cuMemFree, address), CUDA_SUCCESS);
  }
}

Tensor UserMemory::upload(const Tensor& host, int index) {
  const std::size_t size = host.buffer().size();
  CUdeviceptr address = 0;
  if (size != 0) {
    const OnGpu gpu(index);
    DRIVER(cuMemAlloc, &address, size);
    const std::lock_guard lock(mutex_);
    allocations_.emplace_back(index, address);
  }
  Tensor tensor(Buffer::view(reinterpret_cast<void*>(address), size, Device::cuda(index)), host.dtype(),
                host.shape(), host.strides());
  write(host, tensor);
  return tensor;
}

CUdeviceptr address_of(const Tensor& tensor) { return reinterpret_cast<CUdeviceptr>(tensor.buffer().data()); }

void queue_fill(const Tensor& tensor, float value) {
  const int index = tensor.device().index;
  const OnGpu gpu(index);
  DRIVER(cuMemsetD32Async, address_of(tensor), std::bit_cast<unsigned>(value), tensor.numel(),
         current_stream(index));
}

void queue_copy(const Tensor& from, const Tensor& to) {
  const int index = to.device().index;
  const OnGpu gpu(index);
  DRIVER(cuMemcpyDtoDAsync, address_of(to), address_of(from), from.nbytes(), current_stream(index));
}

void synchronize(int index) {
  const OnGpu gpu(index);
  DRIVER(cuStreamSynchronize, current_stream(index));
}

void write(const Tensor& host, const Tensor& to) {
  const int index = to.device().index;
  const Buffer& bytes = host.buffer();
  if (bytes.size() == 0) return;
  const OnGpu gpu(index);
  DRIVER(cuMemcpyHtoDAsync, address_of(to), bytes.data(), bytes.size(), current_stream(index));
  synchronize(index);
}

Tensor download(const Tensor& tensor) {
  if (tensor.device().is_cpu()) return tensor;
  const int index = tensor.device().index;
  const Buffer bytes = Buffer::allocate(tensor.buffer().size());
  if (bytes.size() != 0) {
    const OnGpu gpu(index);
    DRIVER(cuMemcpyDtoHAsync, bytes.data(), address_of(tensor), bytes.size(), current_stream(index));
    synchronize(index);
  }
  return {bytes, tensor.dtype(), tensor.shape(), tensor.strides()};
}

Tensor filled(Int size, float value) { return Tensor::from(std::vector(size, value), {size}); }

testing::AssertionResult matches(const Tensor& tensor, const Tensor& expected) {
  if (tensor.dtype() != expected.dtype() || tensor.shape() != expected.shape())
    return testing::AssertionFailure() << "another dtype or shape";
  // CMakeLists.txt looks for these words.
  if (Value(download(tensor)) != Value(expected)) return testing::AssertionFailure() << "wrong data";
  return testing::AssertionSuccess();
}

}  // namespace tensorcall::test
