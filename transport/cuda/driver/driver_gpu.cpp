#include "transport/cuda/driver/driver_gpu.h"

#include <bit>

#include <fmt/core.h>

#include "transport/cuda/driver/blocks.h"

namespace tensorcall::transport::cuda {
namespace {

// Fewer copies do not repay loading the kernel, and a larger one takes the GPU longer than asking for it
// does.
constexpr std::size_t kFewestForKernel = 16;
constexpr std::size_t kLargestForKernel = std::size_t{8} << 20;

// The per-thread stream is another on each thread, and a tensor may be dropped on any. The default stream is
// ordered against all of them.
CUstream handle_of(Stream stream) noexcept {
  return stream == nullptr || stream == CU_STREAM_PER_THREAD ? CU_STREAM_LEGACY
                                                             : static_cast<CUstream>(stream);
}

std::vector<Gpu*> find_gpus() {
  int count = 0;
  check(api().cuDeviceGetCount(&count), "count the GPUs");
  if (count == 0) throw DeviceError("the process sees no GPU");
  std::vector<Gpu*> found(count);
  for (int index = 0; index != count; ++index) found[index] = new DriverGpu(index);
  return found;
}

}  // namespace

std::span<Gpu* const> gpus() {
  static const auto* const kAll = new std::vector<Gpu*>(find_gpus());
  return *kAll;
}

DriverGpu::Current::Current(Gpu& gpu) {
  check(api_.cuCtxPushCurrent(static_cast<DriverGpu&>(gpu).context()), "use a GPU's context");
  api_.cuThreadExchangeStreamCaptureMode(&mode_);
}

DriverGpu::Current::~Current() {
  api_.cuThreadExchangeStreamCaptureMode(&mode_);
  CUcontext popped = nullptr;
  api_.cuCtxPopCurrent(&popped);
}

DriverGpu::DriverGpu(int index) : index_(index) {
  check(api().cuDeviceGet(&device_, index), "find a GPU");
  CUuuid uuid{};
  check(api().cuDeviceGetUuid_v2(&uuid, device_), "identify a GPU");
  uuid_ = std::bit_cast<Uuid>(uuid);
  check(api().cuDeviceTotalMem(&total_bytes_, device_), "ask about a GPU's memory");
}

bool DriverGpu::has_context() const {
  unsigned flags = 0;
  int active = 0;
  check(api().cuDevicePrimaryCtxGetState(device_, &flags, &active), "ask about a GPU's context");
  return active != 0;
}

bool DriverGpu::can_access(const Gpu& other) const {
  int can = 0;
  check(api().cuDeviceCanAccessPeer(&can, device_, static_cast<const DriverGpu&>(other).device_),
        "ask about peer access");
  return can != 0;
}

std::size_t DriverGpu::free_bytes() {
  std::size_t free = 0;
  std::size_t total = 0;
  check(Current(*this)->cuMemGetInfo(&free, &total), "ask about a GPU's memory");
  return free;
}

std::shared_ptr<Block> DriverGpu::allocate(std::size_t size) {
  try {
    if (supports(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) &&
        supports(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)) {
      return create_exportable_block(
          *this, size,
          wants_rdma_blocks() && supports(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED));
    }
  } catch (const OutOfMemory&) {
    return nullptr;
  } catch (const DeviceError&) {
    // A sandbox or WSL may refuse what the GPU says that it supports, at any step and with any error.
  }
  return create_plain_block(*this, size);
}

std::byte* DriverGpu::allocate_pinned(std::size_t size) {
  void* memory = nullptr;
  check(Current(*this)->cuMemHostAlloc(&memory, size, CU_MEMHOSTALLOC_PORTABLE), "allocate pinned memory");
  return static_cast<std::byte*>(memory);
}

void DriverGpu::free_pinned(std::byte* memory) noexcept {
  try {
    Current(*this)->cuMemFreeHost(memory);
  } catch (const DeviceError&) {
    // The process is exiting, or is a forked child. Either way its driver has let go.
  }
}

bool DriverGpu::is_capturing(Stream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result = Current(*this)->cuStreamIsCapturing(handle_of(stream), &status);
  if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) return true;
  check(result, "use the current CUDA stream");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

void DriverGpu::beside_captures(const std::function<void()>& work) {
  const Current cuda(*this);
  work();
}

void DriverGpu::copy(std::byte* to, const std::byte* from, std::size_t size, Stream stream) {
  check(Current(*this)->cuMemcpyAsync(on_device(to), on_device(from), size, handle_of(stream)),
        "copy a tensor's memory on the GPU");
}

void DriverGpu::copy_rows(Rows to, Rows from, std::size_t width, std::size_t count, Stream stream) {
  if (count > 1) {
    const CUDA_MEMCPY2D rows{.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
                             .srcDevice = on_device(from.first),
                             .srcPitch = from.pitch,
                             .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
                             .dstDevice = on_device(to.first),
                             .dstPitch = to.pitch,
                             .WidthInBytes = width,
                             .Height = count};
    const CUresult result = Current(*this)->cuMemcpy2DAsync(&rows, handle_of(stream));
    // The driver is free to refuse any pitch that it has not chosen itself.
    if (result != CUDA_ERROR_INVALID_VALUE) return check(result, "copy a tensor's memory on the GPU");
  }
  for (std::size_t row = 0; row != count; ++row)
    copy(to.first + row * to.pitch, from.first + row * from.pitch, width, stream);
}

void DriverGpu::copy_all(std::span<const core::DeviceCopy> copies, Stream stream) {
  const bool uses_kernel = uses_kernel_for(copies.size());
  std::vector<core::DeviceCopy> small;
  for (const core::DeviceCopy& each : copies) {
    if (each.size == 0) continue;
    uses_kernel&& each.size <= kLargestForKernel ? small.push_back(each)
                                                 : copy(each.to, each.from, each.size, stream);
  }
  if (small.empty()) return;
  const Current cuda(*this);
  kernel_.launch(small, handle_of(stream));
}

bool DriverGpu::uses_kernel_for(std::size_t copies) {
  if (copies < kFewestForKernel) return false;
  const Current cuda(*this);
  return kernel_.load();
}

void DriverGpu::download(std::byte* to, const std::byte* from, std::size_t size) {
  check(Current(*this)->cuMemcpyAsync(on_device(to), on_device(from), size, own_stream(downloads_)),
        "copy a tensor from the GPU");
  host_copies().downloaded.fetch_add(size, std::memory_order_relaxed);
}

void DriverGpu::upload(std::byte* to, const std::byte* from, std::size_t size) {
  check(Current(*this)->cuMemcpyHtoDAsync(on_device(to), from, size, own_stream(uploads_)),
        "copy a tensor to the GPU");
  host_copies().uploaded.fetch_add(size, std::memory_order_relaxed);
}

Event DriverGpu::record(Stream stream) {
  const Current cuda(*this);
  CUevent event = nullptr;
  if (const std::lock_guard lock(mutex_); !spare_events_.empty()) {
    event = static_cast<CUevent>(spare_events_.back());
    spare_events_.pop_back();
  }
  if (event == nullptr) check(cuda->cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "create a CUDA event");
  const CUresult result = cuda->cuEventRecord(event, handle_of(stream));
  if (result != CUDA_SUCCESS) recycle(event);
  check(result, "record an event on the current CUDA stream");
  return event;
}

bool DriverGpu::has_passed(Event event) {
  const CUresult result = Current(*this)->cuEventQuery(static_cast<CUevent>(event));
  if (result == CUDA_ERROR_NOT_READY) return false;
  check(result, "finish the work on a CUDA stream");
  return true;
}

void DriverGpu::make_wait(Stream stream, Event event) {
  check(Current(*this)->cuStreamWaitEvent(handle_of(stream), static_cast<CUevent>(event), 0),
        "make the current CUDA stream wait");
}

// A stream that waits for the event goes on waiting for what it stood for then.
void DriverGpu::recycle(Event event) noexcept {
  const std::lock_guard lock(mutex_);
  spare_events_.push_back(event);
}

void DriverGpu::wait_for(Event event) {
  check(Current(*this)->cuEventSynchronize(static_cast<CUevent>(event)), "finish the work on a CUDA stream");
}

bool DriverGpu::wait_until_idle() {
  const CUresult result = Current(*this)->cuCtxSynchronize();
  if (result == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) return false;
  check(result, "finish the work on a GPU");
  return true;
}

bool DriverGpu::supports(CUdevice_attribute feature) const {
  int value = 0;
  check(api().cuDeviceGetAttribute(&value, feature, device_), "ask about a GPU");
  return value != 0;
}

// Threads that race here get the same one.
CUcontext DriverGpu::context() {
  CUcontext context = context_.load(std::memory_order_relaxed);
  if (context != nullptr) return context;
  check(api().cuDevicePrimaryCtxRetain(&context, device_),
        fmt::format("create a context on cuda:{}", index_));
  context_.store(context, std::memory_order_relaxed);
  return context;
}

CUstream DriverGpu::own_stream(CUstream& stream) {
  const Current cuda(*this);
  const std::lock_guard lock(mutex_);
  if (stream == nullptr) check(cuda->cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "create a CUDA stream");
  return stream;
}

}  // namespace tensorcall::transport::cuda
