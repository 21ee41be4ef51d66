// The stand-in is strict about memory, within a process and between processes.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstdint>

#include "support.h"

namespace stand_in::test {
namespace {

using Handle = CUmemGenericAllocationHandle;

constexpr std::size_t kBlock = 2 << 20;
constexpr auto kDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

CUresult create(Handle& handle, std::size_t size, CUmemAllocationHandleType type = kDescriptor) {
  const CUmemAllocationProp properties{CU_MEM_ALLOCATION_TYPE_PINNED, type, {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  return cuMemCreate(&handle, size, &properties, 0);
}

CUdeviceptr map_block(Handle handle, CUmemAccess_flags access = CU_MEM_ACCESS_FLAGS_PROT_READWRITE) {
  CUdeviceptr pointer = 0;
  const CUmemAccessDesc description{{CU_MEM_LOCATION_TYPE_DEVICE, 0}, access};
  EXPECT_OK(cuMemAddressReserve(&pointer, kBlock, 0, 0, 0));
  EXPECT_OK(cuMemMap(pointer, kBlock, 0, handle, 0));
  EXPECT_OK(cuMemSetAccess(pointer, kBlock, &description, 1));
  return pointer;
}

CUdeviceptr new_block(CUmemAccess_flags access = CU_MEM_ACCESS_FLAGS_PROT_READWRITE) {
  Handle handle = 0;
  EXPECT_OK(create(handle, kBlock));
  return map_block(handle, access);
}

std::size_t used_memory() {
  std::size_t free = 0;
  std::size_t total = 0;
  EXPECT_OK(cuMemGetInfo(&free, &total));
  return total - free;
}

TEST(StandInMemory, FaultsWhenTheHostReadsIt) {
  const auto touch = [](CUdeviceptr pointer) { return *reinterpret_cast<volatile char*>(pointer); };
  expect_death([&] { touch(allocate()); }, "");
  expect_death([&] { touch(new_block()); }, "");
}

TEST(StandInMemory, IsReadWhenTheCopyRunsUnlessItIsPageable) {
  in_child([] {
    const CUdeviceptr words = allocate(8);
    unsigned pageable = 1;
    void* memory = nullptr;
    EXPECT_OK(cuMemHostAlloc(&memory, 4, 0));
    auto& pinned = *static_cast<unsigned*>(memory) = 1;
    Gate gate(nullptr);
    EXPECT_OK(cuMemcpyHtoDAsync(words, &pageable, 4, nullptr));
    EXPECT_OK(cuMemcpyHtoDAsync(words + 4, &pinned, 4, nullptr));
    pageable = pinned = 2;
    gate.open();
    EXPECT_EQ(read_word(words), 1U);
    EXPECT_EQ(read_word(words + 4), 2U);
    EXPECT_EQ(stand_in_cuda_count("host_bytes") - stand_in_cuda_count("pageable_bytes"), 4U);
  });
}

TEST(StandInMemory, CopiesKeepToBoundsAndPitches) {
  in_child([] {
    const std::array<char, 6> rows{1, 2, 0, 3, 4, 0};
    const CUdeviceptr from = allocate(6);
    const CUdeviceptr to = allocate(4);
    EXPECT_OK(cuMemcpyHtoD(from, rows.data(), 6));
    EXPECT_EQ(cuMemcpyDtoD(to, from, 5), CUDA_ERROR_INVALID_VALUE);
    const auto gather = [&](std::size_t pitch) {
      const CUDA_MEMCPY2D plan{.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                               .srcDevice = from,
                               .srcPitch = pitch,
                               .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                               .dstDevice = to,
                               .dstPitch = 2,
                               .WidthInBytes = 2,
                               .Height = 2};
      return cuMemcpy2DAsync(&plan, nullptr);
    };
    EXPECT_EQ(gather(1), CUDA_ERROR_INVALID_VALUE);
    EXPECT_EQ(gather(5), CUDA_ERROR_INVALID_VALUE);
    EXPECT_OK(gather(3));
    EXPECT_EQ(read_word(to), 0x04030201U);
  });
}

TEST(StandInMemory, MappingKeepsToGranularityReservationsAndAccess) {
  in_child([] {
    Handle handle = 0;
    int descriptor = -1;
    EXPECT_EQ(create(handle, 4096), CUDA_ERROR_INVALID_VALUE);
    EXPECT_EQ(create(handle, std::size_t{1} << 40), CUDA_ERROR_OUT_OF_MEMORY);
    EXPECT_OK(create(handle, kBlock, CU_MEM_HANDLE_TYPE_NONE));
    EXPECT_EQ(cuMemExportToShareableHandle(&descriptor, handle, kDescriptor, 0), CUDA_ERROR_INVALID_VALUE);
    const CUdeviceptr block = map_block(handle);
    EXPECT_EQ(cuMemMap(block, kBlock, 0, handle, 0), CUDA_ERROR_INVALID_VALUE);
    EXPECT_EQ(cuMemMap(block + kBlock, kBlock, 0, handle, 0), CUDA_ERROR_INVALID_VALUE);
    EXPECT_EQ(cuMemAddressFree(block, kBlock), CUDA_ERROR_INVALID_VALUE);
    EXPECT_OK(cuMemsetD32Async(block, 7, 1, nullptr));
    EXPECT_EQ(read_word(map_block(handle, CU_MEM_ACCESS_FLAGS_PROT_READ)), 7U);
    const CUmemLocation other{CU_MEM_LOCATION_TYPE_DEVICE, 1};
    unsigned long long access = CU_MEM_ACCESS_FLAGS_PROT_READ;
    EXPECT_OK(cuMemGetAccess(&access, &other, block + 1));
    EXPECT_EQ(access, CU_MEM_ACCESS_FLAGS_PROT_NONE);
    use_device(1);
    EXPECT_EQ(cuMemsetD32Async(block, 7, 1, nullptr), CUDA_ERROR_INVALID_VALUE);
  });
  expect_death([] { cuMemsetD32Async(new_block(CU_MEM_ACCESS_FLAGS_PROT_READ), 7, 1, nullptr); },
               "read-only");
}

TEST(StandInMemory, CannotGoWhileQueuedWorkRefersToIt) {
  const auto in_use = [](CUdeviceptr pointer) {
    stand_in_cuda_spin(nullptr, 3'600'000'000'000);
    cuMemsetD32Async(pointer, 7, 1, nullptr);
    return pointer;
  };
  expect_death([&] { cuMemFree(in_use(allocate())); }, "queued work still refers to the memory");
  expect_death([&] { cuMemUnmap(in_use(new_block()), kBlock); }, "queued work still refers to the memory");
}

TEST(StandInMemory, CrossesProcessesAndOutlivesAKilledExporter) {
  const int ledger = ::memfd_create("ledger", MFD_CLOEXEC);
  Variables machine{{"STAND_IN_CUDA_LEDGER", "/proc/self/fd/" + std::to_string(ledger)}};
  std::array<int, 2> line{};
  ASSERT_EQ(::pipe(line.data()), 0);
  Child exporter([&](Child& parent) {
    start(machine);
    allocate(1000);
    Handle handle = 0;
    std::array<int, 2> owner_and_descriptor{::getpid()};
    EXPECT_OK(create(handle, kBlock));
    EXPECT_OK(cuMemsetD32Async(map_block(handle), 7, 1, nullptr));
    EXPECT_OK(cuCtxSynchronize());
    EXPECT_OK(cuMemExportToShareableHandle(&owner_and_descriptor[1], handle, kDescriptor, 0));
    EXPECT_EQ(::write(line[1], owner_and_descriptor.data(), 8), 8);
    parent.await();
  });
  ::close(line[1]);
  std::array<int, 2> named{};
  ASSERT_EQ(::read(line[0], named.data(), 8), 8);
  const std::string path = "/proc/" + std::to_string(named[0]) + "/fd/" + std::to_string(named[1]);
  const std::intptr_t descriptor = ::open(path.c_str(), O_RDWR);
  Handle handle = 0;
  const auto take = [&] {
    return cuMemImportFromShareableHandle(&handle, reinterpret_cast<void*>(descriptor), kDescriptor);
  };

  in_child([&] { EXPECT_EQ(take(), CUDA_ERROR_INVALID_VALUE); }, {{"STAND_IN_CUDA_MACHINE", "other"}});
  in_child([&] { EXPECT_EQ(take(), CUDA_ERROR_NOT_SUPPORTED); }, {{"STAND_IN_CUDA_LACKS", "import"}});
  in_child([&] { EXPECT_EQ(take(), CUDA_ERROR_INVALID_DEVICE); },
           {{"CUDA_VISIBLE_DEVICES", "1"}, {"STAND_IN_CUDA_LACKS", "peer_access"}});
  const auto import_and_read = [&] {
    EXPECT_OK(take());
    EXPECT_EQ(read_word(map_block(handle)), 7U);
  };
  in_child(import_and_read, {{"CUDA_VISIBLE_DEVICES", "1"}});
  const auto import_and_count = [&](std::size_t expected) {
    import_and_read();
    EXPECT_EQ(used_memory(), expected);
  };
  in_child([&] { import_and_count(kBlock + 1000); }, machine);
  exporter.kill();
  in_child([&] { import_and_count(kBlock); }, machine);
  for (const int file : {ledger, line[0], static_cast<int>(descriptor)}) ::close(file);
}

}  // namespace
}  // namespace stand_in::test
