// Copies, fills and the library's kernel. They are checked when they are queued, and touch the memory when
// they run.
#include <algorithm>
#include <cstring>
#include <span>
#include <string_view>
#include <tuple>
#include <vector>

#include "addresses.h"
#include "capture.h"
#include "counts.h"
#include "machine.h"
#include "stream.h"

namespace stand_in {
namespace {

enum class Memory : std::uint8_t { device, pinned, pageable };
enum class Call : std::uint8_t { asynchronous, synchronous };

// One end of a copy, as the caller describes it.
struct End {
  CUmemorytype type;
  CUdeviceptr address;
  std::size_t pitch = 0;
};

End device(CUdeviceptr address) { return {CU_MEMORYTYPE_DEVICE, address}; }
End host(const void* address) { return {CU_MEMORYTYPE_HOST, reinterpret_cast<CUdeviceptr>(address)}; }
End unified(CUdeviceptr address) { return {CU_MEMORYTYPE_UNIFIED, address}; }

struct Shape {
  std::size_t width;
  std::size_t height = 1;
};

// One end of a copy, where its bytes really are.
struct Rows {
  Memory memory;
  std::byte* bytes;
  std::size_t pitch;
};

// Checks that `gpu` may touch all of the end, and notes the memory in `work`.
Rows resolve(End end, Shape shape, int gpu, CUmemAccess_flags needed, Work& work) {
  std::size_t extent = 0;
  require(!__builtin_mul_overflow(end.pitch, shape.height - 1, &extent) &&
              !__builtin_add_overflow(extent, shape.width, &extent),
          CUDA_ERROR_INVALID_VALUE, "the range is larger than the address space");
  const Region* first = region_at(end.address);
  const bool on_device = first && first->kind != Region::Kind::pinned;
  require(end.address != 0, CUDA_ERROR_INVALID_VALUE, "a pointer is null");
  require(on_device || end.type != CU_MEMORYTYPE_DEVICE, CUDA_ERROR_INVALID_VALUE,
          "a device pointer does not point at device memory");
  require(!on_device || end.type != CU_MEMORYTYPE_HOST, CUDA_ERROR_INVALID_VALUE,
          "a host pointer points at device memory");
  if (!first) return {Memory::pageable, reinterpret_cast<std::byte*>(end.address), end.pitch};

  for (std::size_t covered = 0; covered < extent;) {
    const Region* region = region_at(end.address + covered);
    require(
        region == first || (region && region->kind == Region::Kind::mapped && first->kind == region->kind),
        CUDA_ERROR_INVALID_VALUE, "the range runs past the end of the memory");
    require(region->access[gpu] != CU_MEM_ACCESS_FLAGS_PROT_NONE, CUDA_ERROR_INVALID_VALUE,
            "cuMemSetAccess has not given the stream's device access to the memory");
    insist(region->access[gpu] >= needed, "the memory is mapped read-only");
    work.uses.push_back(immortal<Regions>().at(region->start));
    covered = region->start + region->size - end.address;
  }
  return {on_device ? Memory::device : Memory::pinned, first->bytes + (end.address - first->start),
          end.pitch};
}

void copy_rows(Rows to, Rows from, Shape shape) {
  for (std::size_t row = 0; row < shape.height; ++row) {
    std::memcpy(to.bytes + row * to.pitch, from.bytes + row * from.pitch, shape.width);
  }
}

void count_copy(Memory to, Memory from, std::size_t size) {
  if (to == Memory::device && from == Memory::device) {
    counts.copied_bytes += size;
  } else if (to == Memory::device || from == Memory::device) {
    counts.host_bytes += size;
    if (to == Memory::pageable || from == Memory::pageable) counts.pageable_bytes += size;
  }
}

// The host waits no more than CUDA's notes on synchronisation say. Even a synchronous copy returns early if
// it stays on the device, or once a pageable source has been set aside.
void copy(End target, End source, Shape shape, CUstream handle, Call call = Call::asynchronous) {
  current_context();
  const auto stream = stream_of(handle);
  if (shape.width == 0 || shape.height == 0) return;
  Work work;
  const int gpu = stream->context.gpu;
  const Rows to = resolve(target, shape, gpu, CU_MEM_ACCESS_FLAGS_PROT_READWRITE, work);
  Rows from = resolve(source, shape, gpu, CU_MEM_ACCESS_FLAGS_PROT_READ, work);
  const auto [low, high] = std::minmax(target.address, source.address);
  insist(high - low >= shape.width, "the source and the destination overlap");
  if (captures_work(*stream)) return;
  ++counts.copy_calls;
  count_copy(to.memory, from.memory, shape.width * shape.height);

  if (from.memory == Memory::pageable) {
    if (call == Call::synchronous) stream->synchronize();
    const std::shared_ptr<std::byte[]> staging(new std::byte[shape.width * shape.height]);
    const Rows staged{Memory::pageable, staging.get(), shape.width};
    copy_rows(staged, from, shape);
    from = staged;
    work.uses.push_back(staging);
  }
  work.run = [=] { copy_rows(to, from, shape); };
  const Point done = stream->queue(std::move(work));
  const bool pinned = to.memory == Memory::pinned || from.memory == Memory::pinned;
  if (to.memory == Memory::pageable || (pinned && call == Call::synchronous)) {
    ++counts.stream_syncs;
    done.wait();
  }
}

End end_of_2d(CUmemorytype type, const void* on_host, CUdeviceptr on_device, std::size_t x, std::size_t y,
              std::size_t pitch, std::size_t width) {
  require(type == CU_MEMORYTYPE_HOST || type == CU_MEMORYTYPE_DEVICE || type == CU_MEMORYTYPE_UNIFIED,
          CUDA_ERROR_INVALID_VALUE, "the memory type is not host, device or unified");
  require(pitch >= x + width, CUDA_ERROR_INVALID_VALUE, "a pitch is less than the width");
  require(pitch <= kMaxPitch, CUDA_ERROR_INVALID_VALUE, "a pitch is above CU_DEVICE_ATTRIBUTE_MAX_PITCH");
  return {type, (type == CU_MEMORYTYPE_HOST ? host(on_host).address : on_device) + y * pitch + x, pitch};
}

template <class Element>
void fill(CUdeviceptr address, Element value, std::size_t count, CUstream handle) {
  current_context();
  const auto stream = stream_of(handle);
  if (count == 0) return;
  require(address % sizeof value == 0, CUDA_ERROR_INVALID_VALUE, "the pointer is not aligned");
  Work work;
  const std::size_t size = count * sizeof value;
  const Rows to =
      resolve(device(address), {size}, stream->context.gpu, CU_MEM_ACCESS_FLAGS_PROT_READWRITE, work);
  // By doubling, since a loop over the elements crawls in a build that is not optimised.
  work.run = [=] {
    std::memcpy(to.bytes, &value, sizeof value);
    for (std::size_t filled = sizeof value; filled < size; filled *= 2) {
      std::memcpy(to.bytes + filled, to.bytes, std::min(filled, size - filled));
    }
  };
  stream->queue(std::move(work));
}

// An entry of the argument of the kernel `copy_all`, the only one that is known here.
struct KernelCopy {
  CUdeviceptr to;
  CUdeviceptr from;
  std::size_t size;
};

// A module and its function are both the address of their context.
void copy_all(CUfunction function, std::span<const KernelCopy> copies, CUstream handle) {
  require(static_cast<void*>(function) == &current_context(), CUDA_ERROR_INVALID_HANDLE,
          "the function is another context's");
  const auto stream = stream_of(handle);
  Work work;
  std::vector<std::tuple<Rows, Rows, Shape>> resolved;
  for (const auto& [to, from, size] : copies) {
    const auto reach = [&, shape = Shape{size}](CUdeviceptr address, CUmemAccess_flags needed) {
      return resolve(device(address), shape, stream->context.gpu, needed, work);
    };
    resolved.emplace_back(reach(to, CU_MEM_ACCESS_FLAGS_PROT_READWRITE),
                          reach(from, CU_MEM_ACCESS_FLAGS_PROT_READ), Shape{size});
  }
  if (captures_work(*stream)) return;
  ++counts.copy_calls;
  for (const KernelCopy& each : copies) counts.copied_bytes += each.size;
  work.run = [resolved] {
    for (const auto& [to, from, shape] : resolved) copy_rows(to, from, shape);
  };
  stream->queue(std::move(work));
}

}  // namespace

extern "C" {

CUresult cuModuleLoadData(CUmodule* module, const void* /*image*/) {
  return enter([&] {
    refuse_if_unsafe();
    require(machine().has_compiler, CUDA_ERROR_JIT_COMPILER_NOT_FOUND);
    *module = reinterpret_cast<CUmodule>(&current_context());
  });
}

CUresult cuModuleGetFunction(CUfunction* hfunc, CUmodule hmod, const char* name) {
  return enter([&] {
    require(std::string_view(name) == "copy_all", CUDA_ERROR_NOT_FOUND);
    *hfunc = reinterpret_cast<CUfunction>(hmod);
  });
}

CUresult cuLaunchKernel(CUfunction f, unsigned x, unsigned y, unsigned /*gridDimZ*/, unsigned /*blockDimX*/,
                        unsigned /*blockDimY*/, unsigned /*blockDimZ*/, unsigned /*sharedMemBytes*/,
                        CUstream stream, void** params, void** /*extra*/) {
  return enter([&] {
    require(x != 0 && y != 0, CUDA_ERROR_INVALID_VALUE, "the grid is empty");
    copy_all(f, {static_cast<const KernelCopy*>(params[0]), y}, stream);
  });
}

CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, std::size_t count, CUstream stream) {
  return enter([&] { copy(unified(dst), unified(src), {count}, stream); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr dst, CUdeviceptr src, std::size_t count, CUstream stream) {
  return enter([&] { copy(device(dst), device(src), {count}, stream); });
}

CUresult cuMemcpyDtoHAsync(void* dst, CUdeviceptr src, std::size_t count, CUstream stream) {
  return enter([&] { copy(host(dst), device(src), {count}, stream); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr dst, const void* src, std::size_t count, CUstream stream) {
  return enter([&] { copy(device(dst), host(src), {count}, stream); });
}

CUresult cuMemcpy(CUdeviceptr dst, CUdeviceptr src, std::size_t count) {
  return enter([&] { copy(unified(dst), unified(src), {count}, CU_STREAM_LEGACY, Call::synchronous); });
}

CUresult cuMemcpyDtoD(CUdeviceptr dst, CUdeviceptr src, std::size_t count) {
  return enter([&] { copy(device(dst), device(src), {count}, CU_STREAM_LEGACY, Call::synchronous); });
}

CUresult cuMemcpyDtoH(void* dst, CUdeviceptr src, std::size_t count) {
  return enter([&] { copy(host(dst), device(src), {count}, CU_STREAM_LEGACY, Call::synchronous); });
}

CUresult cuMemcpyHtoD(CUdeviceptr dst, const void* src, std::size_t count) {
  return enter([&] { copy(device(dst), host(src), {count}, CU_STREAM_LEGACY, Call::synchronous); });
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* plan, CUstream stream) {
  return enter([&] {
    const End dst = end_of_2d(plan->dstMemoryType, plan->dstHost, plan->dstDevice, plan->dstXInBytes,
                              plan->dstY, plan->dstPitch, plan->WidthInBytes);
    const End src = end_of_2d(plan->srcMemoryType, plan->srcHost, plan->srcDevice, plan->srcXInBytes,
                              plan->srcY, plan->srcPitch, plan->WidthInBytes);
    copy(dst, src, {plan->WidthInBytes, plan->Height}, stream);
  });
}

CUresult cuMemsetD8Async(CUdeviceptr dst, unsigned char uc, std::size_t n, CUstream stream) {
  return enter([&] { fill(dst, uc, n, stream); });
}

CUresult cuMemsetD32Async(CUdeviceptr dst, unsigned ui, std::size_t n, CUstream stream) {
  return enter([&] { fill(dst, ui, n, stream); });
}

}  // extern "C"
}  // namespace stand_in
