#include "addresses.h"

#include <sys/mman.h>

#include <iterator>
#include <utility>

#include "counts.h"

namespace stand_in {
namespace {

Counts::Count& count_of(const Region& region) {
  return region.kind == Region::Kind::pinned ? counts.pinned_bytes : counts.mapped_bytes;
}

}  // namespace

Pages::Pages(std::size_t size, int protection)
    : data_(static_cast<std::byte*>(::mmap(nullptr, size, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))),
      size_(size) {
  require(data_ != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  ::madvise(data_, size, MADV_DONTFORK);
}

Pages::~Pages() { ::munmap(data_, size_); }

void add_region(Region region) {
  count_of(region) += region.size;
  const CUdeviceptr start = region.start;
  immortal<Regions>().emplace(start, std::make_shared<Region>(std::move(region)));
}

void remove_region(CUdeviceptr start) {
  const auto region = std::move(immortal<Regions>().extract(start).mapped());
  insist(region.use_count() == 1, "queued work still refers to the memory");
  count_of(*region) -= region->size;
}

Region* region_at(CUdeviceptr address) {
  const auto next = immortal<Regions>().upper_bound(address);
  if (next == immortal<Regions>().begin()) return nullptr;
  Region& region = *std::prev(next)->second;
  return address - region.start < region.size ? &region : nullptr;
}

bool any_region_in(CUdeviceptr start, std::size_t size) {
  const auto next = immortal<Regions>().lower_bound(start);
  return region_at(start) || (next != immortal<Regions>().end() && next->first - start < size);
}

}  // namespace stand_in
