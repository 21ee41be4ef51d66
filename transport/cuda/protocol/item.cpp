#include "transport/cuda/protocol/item.h"

#include <fmt/core.h>

#include "transport/cuda/memory/gather.h"
#include "transport/cuda/memory/pinned.h"

namespace tensorcall::transport::cuda {
namespace {

// A GPU copies aligned memory faster. Even an empty item gets an address.
std::size_t spilled_size(const Item& item) noexcept { return core::round_up(item.size + 1, 256); }

}  // namespace

bool Copier::copy_on_gpu(std::span<Item* const> items) {
  std::vector<Pool::Wanted> wanted;
  for (const Item* item : items) wanted.push_back({item->gpu, item->size});
  const auto ranges = pool_.allocate_if_room(purpose_, wanted);
  if (!ranges) return false;
  for (std::size_t i = 0; i != items.size(); ++i) {
    const std::shared_ptr<Range>& range = (*ranges)[i];
    queue(*items[i], range->data(), range, purpose_ == Purpose::staging ? range.get() : nullptr);
  }
  return true;
}

void Copier::copy(std::span<Item* const> items) {
  if (!copy_on_gpu(items)) spill(items);
}

// A copy into ordinary memory would block this thread until the stream got there.
void Copier::spill(std::span<Item* const> items) {
  std::size_t total = 0;
  for (const Item* item : items) {
    // A broadcast view can claim any size, and pinning that much could end the process.
    if (item->size > item->gpu->total_bytes()) {
      throw DeviceError(fmt::format("a tensor of {} bytes is larger than all of cuda:{}'s memory", item->size,
                                    item->gpu->index()));
    }
    total += spilled_size(*item);
  }
  const std::shared_ptr<std::byte> memory = allocate_spill(*items.front()->gpu, total);
  std::byte* next = memory.get();
  for (Item* item : items) {
    queue(*item, std::exchange(next, next + spilled_size(*item)), memory, nullptr);
    item->is_spilled = true;
  }
}

void Copier::queue(Item& item, std::byte* to, std::shared_ptr<const void> owner, const Range* range) {
  Gpu& gpu = *item.gpu;
  Stream stream = stream_of_(gpu);
  copied_.cover(gpu, stream);
  copied_.keep(item.owner);
  copied_.keep(owner);
  if (item.view != nullptr) {
    gather(*item.view, to, gpu, stream);
  } else if (item.size != 0) {
    gpu.copy(to, item.data, item.size, stream);
  }
  item = {.gpu = &gpu, .data = to, .size = item.size, .owner = std::move(owner), .range = range};
}

}  // namespace tensorcall::transport::cuda
