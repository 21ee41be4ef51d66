// Reserved addresses, and the physical memory that is mapped at them.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <iterator>
#include <span>
#include <vector>

#include "addresses.h"
#include "physical.h"

namespace stand_in {
namespace {

struct Reservation {
  Reservation(std::size_t size, std::size_t alignment)
      : size(size), addresses(size + alignment, PROT_NONE), storage(size, PROT_NONE) {}

  std::size_t size;
  Pages addresses;
  Pages storage;  // At the same offsets, so that neighbouring mappings are neighbours here too.
};

using Reservations = std::map<CUdeviceptr, std::unique_ptr<Reservation>>;

std::byte* storage_for(CUdeviceptr start, std::size_t size) {
  const auto next = immortal<Reservations>().upper_bound(start);
  if (next == immortal<Reservations>().begin()) return nullptr;
  const auto& [base, reservation] = *std::prev(next);
  const bool inside = size <= reservation->size && start - base <= reservation->size - size;
  return inside ? reservation->storage.data() + (start - base) : nullptr;
}

void remap(std::byte* bytes, std::size_t size, int protection, int flags, int file) {
  require(::mmap(bytes, size, protection, flags | MAP_FIXED, file, 0) != MAP_FAILED,
          CUDA_ERROR_OUT_OF_MEMORY);
  ::madvise(bytes, size, MADV_DONTFORK);
}

std::vector<Region*> whole_mappings(CUdeviceptr start, std::size_t size) {
  std::vector<Region*> regions;
  std::size_t covered = 0;
  do {
    Region* region = region_at(start + covered);
    require(region && region->kind == Region::Kind::mapped && region->start == start + covered &&
                region->size <= size - covered,
            CUDA_ERROR_INVALID_VALUE, "the range does not consist of whole mappings");
    regions.push_back(region);
    covered += region->size;
  } while (covered < size);
  return regions;
}

}  // namespace

extern "C" {

CUresult cuMemAddressReserve(CUdeviceptr* ptr, std::size_t size, std::size_t alignment, CUdeviceptr addr,
                             unsigned long long flags) {
  return enter([&] {
    begin_vmm_call();
    require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags must be 0");
    require((alignment & (alignment - 1)) == 0, CUDA_ERROR_INVALID_VALUE, "the alignment is no power of two");
    require(size > 0 && size % kGranularity == 0 && addr % ::getpagesize() == 0, CUDA_ERROR_INVALID_VALUE,
            "the size or the address is not aligned");
    alignment = std::max(alignment, kGranularity);
    auto reservation = std::make_unique<Reservation>(size, alignment);
    *ptr = (reservation->addresses.address() + alignment - 1) / alignment * alignment;
    immortal<Reservations>().emplace(*ptr, std::move(reservation));
  });
}

CUresult cuMemAddressFree(CUdeviceptr ptr, std::size_t size) {
  return enter([&] {
    begin_vmm_call();
    const auto found = immortal<Reservations>().find(ptr);
    require(found != immortal<Reservations>().end() && found->second->size == size, CUDA_ERROR_INVALID_VALUE,
            "the range is not a whole reservation");
    require(!any_region_in(ptr, size), CUDA_ERROR_INVALID_VALUE, "the range is still mapped");
    immortal<Reservations>().erase(found);
  });
}

CUresult cuMemMap(CUdeviceptr ptr, std::size_t size, std::size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
  return enter([&] {
    begin_vmm_call();
    const Physical& memory = physical_of(handle);
    require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags must be 0");
    require(size > 0 && size % kGranularity == 0 && ptr % kGranularity == 0, CUDA_ERROR_INVALID_VALUE,
            "the size or the address is not a multiple of the granularity");
    require(size <= memory.charge->size, CUDA_ERROR_INVALID_VALUE, "the memory is smaller than the range");
    require(offset == 0 && size == memory.charge->size, CUDA_ERROR_NOT_SUPPORTED,
            "memory can only be mapped whole");
    std::byte* bytes = storage_for(ptr, size);
    require(bytes != nullptr, CUDA_ERROR_INVALID_VALUE, "the range is not inside a reservation");
    require(!any_region_in(ptr, size), CUDA_ERROR_INVALID_VALUE, "the range is already mapped");
    remap(bytes, size, PROT_READ | PROT_WRITE, MAP_SHARED, memory.file);
    add_region({Region::Kind::mapped, ptr, size, bytes, {}, nullptr, memory.charge});
  });
}

CUresult cuMemUnmap(CUdeviceptr ptr, std::size_t size) {
  return enter([&] {
    begin_vmm_call();
    for (const Region* region : whole_mappings(ptr, size)) {
      std::byte* const bytes = region->bytes;
      const std::size_t length = region->size;
      remove_region(region->start);
      remap(bytes, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    }
  });
}

CUresult cuMemSetAccess(CUdeviceptr ptr, std::size_t size, const CUmemAccessDesc* descriptions,
                        std::size_t count) {
  return enter([&] {
    begin_vmm_call();
    require(machine().can_set_access, CUDA_ERROR_UNKNOWN);
    require(count > 0, CUDA_ERROR_INVALID_VALUE, "there is no description");
    for (Region* region : whole_mappings(ptr, size)) {
      for (const auto& [location, access] : std::span(descriptions, count)) {
        require(location.type == CU_MEM_LOCATION_TYPE_DEVICE, CUDA_ERROR_INVALID_VALUE,
                "the location is not a device");
        const int gpu = gpu_of(location.id);
        require(gpu == region->charge->gpu || machine().has_peer_access, CUDA_ERROR_INVALID_DEVICE);
        const bool in_use = immortal<Regions>().at(region->start).use_count() > 1;
        insist(access >= region->access[gpu] || !in_use, "queued work still needs the access");
        region->access[gpu] = access;
      }
    }
  });
}

CUresult cuMemGetAccess(unsigned long long* flags, const CUmemLocation* location, CUdeviceptr ptr) {
  return enter([&] {
    const Region* region = region_at(ptr);
    require(region && region->kind == Region::Kind::mapped, CUDA_ERROR_INVALID_VALUE,
            "the address is not mapped");
    require(location->type == CU_MEM_LOCATION_TYPE_DEVICE, CUDA_ERROR_INVALID_VALUE,
            "the location is not a device");
    *flags = region->access[gpu_of(location->id)];
  });
}

}  // extern "C"
}  // namespace stand_in
