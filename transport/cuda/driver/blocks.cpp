#include "transport/cuda/driver/blocks.h"

#include <algorithm>

#include <fmt/core.h>

#include "transport/cuda/driver/driver_gpu.h"

namespace tensorcall::transport::cuda {
namespace {

using Current = DriverGpu::Current;

constexpr auto kHandleType = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

CUmemLocation location_of(const Gpu& gpu) noexcept { return {CU_MEM_LOCATION_TYPE_DEVICE, gpu.index()}; }

class ExportableBlock final : public Block {
 public:
  ExportableBlock(Gpu& gpu, CUmemGenericAllocationHandle handle, std::size_t size) noexcept
      : size_(size), gpu_(&gpu), handle_(handle) {}
  ExportableBlock(core::Descriptor file, std::size_t size) noexcept : size_(size), file_(std::move(file)) {}

  ~ExportableBlock() override {
    if (gpu_ == nullptr) return;
    try {
      const Current cuda(*gpu_);
      for (const Mapping& mapping : mappings_) {
        if (mapping.address == 0) continue;
        cuda->cuMemUnmap(mapping.address, size_);
        cuda->cuMemAddressFree(mapping.address, size_);
      }
      cuda->cuMemRelease(handle_);
    } catch (const DeviceError&) {
      // The process is exiting, or is a forked child. Either way its driver has let go.
    }
  }

  std::size_t size() const noexcept override { return size_; }

  std::byte* address(Gpu& user, Access access) override {
    open(user);
    const std::lock_guard lock(mapping_mutex_);
    Mapping& mapping = mappings_[static_cast<std::size_t>(access)];
    if (std::find(mapping.users.begin(), mapping.users.end(), &user) == mapping.users.end()) {
      const Current cuda(user);
      if (mapping.address == 0) mapping.address = map(cuda);
      check(grant(cuda, mapping.address, user, access),
            fmt::format("give cuda:{} access to the memory", user.index()));
      // Enabling peer access covers only cuMemAlloc's memory, while PyTorch takes it to cover all. A peer
      // that refuses is no reason to keep the memory from `user`.
      for (const Gpu* peer : gpus()) {
        if (peer != &user && peer->can_access(user)) grant(cuda, mapping.address, *peer, access);
      }
      mapping.users.push_back(&user);
    }
    return reinterpret_cast<std::byte*>(mapping.address);
  }

  core::Descriptor export_file() override {
    int file = -1;
    check(Current(*gpu_)->cuMemExportToShareableHandle(&file, handle_, kHandleType, 0), "export GPU memory");
    return core::Descriptor(file);
  }

  void open(Gpu& user) override {
    const std::lock_guard lock(opening_mutex_);
    if (gpu_ != nullptr) return;
    void* file = reinterpret_cast<void*>(std::intptr_t{file_.get()});
    check(Current(user)->cuMemImportFromShareableHandle(&handle_, file, kHandleType), "import GPU memory");
    gpu_ = &user;
    file_ = {};
  }

 private:
  struct Mapping {
    CUdeviceptr address = 0;
    std::vector<const Gpu*> users;
  };

  CUdeviceptr map(const Current& cuda) const {
    CUdeviceptr address = 0;
    check(cuda->cuMemAddressReserve(&address, size_, 0, 0, 0), "reserve addresses on the GPU");
    const CUresult result = cuda->cuMemMap(address, size_, 0, handle_, 0);
    if (result != CUDA_SUCCESS) cuda->cuMemAddressFree(address, size_);
    check(result, "map GPU memory");
    return address;
  }

  CUresult grant(const Current& cuda, CUdeviceptr address, const Gpu& gpu, Access access) const {
    const CUmemAccessDesc rights{location_of(gpu), access == Access::write
                                                       ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE
                                                       : CU_MEM_ACCESS_FLAGS_PROT_READ};
    return cuda->cuMemSetAccess(address, size_, &rights, 1);
  }

  const std::size_t size_;

  // Not the one below, which is held while mapping waits for the GPU.
  std::mutex opening_mutex_;
  core::Descriptor file_;
  // Null until there is a handle.
  Gpu* gpu_ = nullptr;
  CUmemGenericAllocationHandle handle_ = 0;

  std::mutex mapping_mutex_;
  // By Access.
  std::array<Mapping, 2> mappings_;
};

class PlainBlock final : public Block {
 public:
  PlainBlock(Gpu& gpu, CUdeviceptr address, std::size_t size) noexcept
      : gpu_(gpu), address_(address), size_(size) {}

  ~PlainBlock() override {
    try {
      Current(gpu_)->cuMemFree(address_);
    } catch (const DeviceError&) {
      // As above.
    }
  }

  std::size_t size() const noexcept override { return size_; }
  // Any GPU can copy from there, and nothing can make it read-only.
  std::byte* address(Gpu& /*user*/, Access /*access*/) override {
    return reinterpret_cast<std::byte*>(address_);
  }
  core::Descriptor export_file() override {
    throw DeviceError(fmt::format("cuda:{} cannot export its memory as a file descriptor", gpu_.index()));
  }
  void open(Gpu& /*user*/) override {}

 private:
  Gpu& gpu_;
  const CUdeviceptr address_;
  const std::size_t size_;
};

}  // namespace

std::shared_ptr<Block> create_exportable_block(Gpu& gpu, std::size_t size, bool for_rdma) {
  const Current cuda(gpu);
  const CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                       .requestedHandleTypes = kHandleType,
                                       .location = location_of(gpu),
                                       .allocFlags = {.gpuDirectRDMACapable = for_rdma}};
  std::size_t granularity = 0;
  check(cuda->cuMemGetAllocationGranularity(&granularity, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
        "ask about a GPU's memory");
  size = core::round_up(size, granularity);
  CUmemGenericAllocationHandle handle = 0;
  check(cuda->cuMemCreate(&handle, size, &properties, 0), "allocate GPU memory");
  auto block = std::make_shared<ExportableBlock>(gpu, handle, size);
  block->address(gpu, Access::write);
  return block;
}

std::shared_ptr<Block> create_plain_block(Gpu& gpu, std::size_t size) {
  CUdeviceptr address = 0;
  const CUresult result = Current(gpu)->cuMemAlloc(&address, size);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
  check(result, "allocate GPU memory");
  return std::make_shared<PlainBlock>(gpu, address, size);
}

std::shared_ptr<Block> import_block(core::Descriptor file, std::size_t size) {
  return std::make_shared<ExportableBlock>(std::move(file), size);
}

}  // namespace tensorcall::transport::cuda
