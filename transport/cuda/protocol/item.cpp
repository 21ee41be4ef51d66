#include "transport/cuda/protocol/item.h"

#include <map>

#include <fmt/core.h>

#include "transport/cuda/memory/gather.h"
#include "transport/cuda/memory/pinned.h"

namespace tensorcall::transport::cuda {
namespace {

// CUDA promises that an upload of up to 64 KB from ordinary memory does not block. Each tensor takes copies
// of its own, so for more tensors the GPU's switch between processes is the lesser cost.
constexpr std::size_t kMostSmallBytes = std::size_t{32} << 10;
constexpr std::size_t kMostSmallItems = 16;

// A GPU copies aligned memory faster.
constexpr std::size_t kSpillAlignment = 256;
static_assert(kMostSmallBytes + kMostSmallItems * kSpillAlignment <= kSlotBytes);

// Even an empty item gets an address.
std::size_t spilled_size(const Item& item) noexcept { return core::round_up(item.size + 1, kSpillAlignment); }

void copy_alone(const Item& item, std::byte* to, Stream stream) {
  if (item.view != nullptr) return gather(*item.view, to, *item.gpu, stream);
  if (item.size != 0) item.gpu->copy(to, item.data, item.size, stream);
}

}  // namespace

bool Copier::copy_on_gpu(std::span<Item* const> items) {
  std::vector<Pool::Wanted> wanted;
  for (const Item* item : items) wanted.push_back({item->gpu, item->size});
  const auto ranges = pool_.allocate_if_room(purpose_, wanted);
  if (!ranges) return false;
  std::map<Gpu*, std::vector<core::DeviceCopy>> copies;
  for (std::size_t i = 0; i != items.size(); ++i) {
    Item& item = *items[i];
    const std::shared_ptr<Range>& range = (*ranges)[i];
    Stream stream = keep_both_ends(item, range);
    if (item.view == nullptr && !item.is_spilled) {
      copies[item.gpu].push_back({range->data(), item.data, item.size});
    } else {
      copy_alone(item, range->data(), stream);
    }
    item = {.gpu = item.gpu,
            .data = range->data(),
            .size = item.size,
            .owner = range,
            .range = purpose_ == Purpose::staging ? range.get() : nullptr};
  }
  for (const auto& [gpu, own] : copies) gpu->copy_all(own, stream_of_(*gpu));
  return true;
}

void Copier::copy(std::span<Item* const> items) {
  if (!copy_on_gpu(items)) spill(items);
}

bool Copier::copy_if_small(std::span<Item* const> items) {
  if (items.size() > kMostSmallItems) return false;
  std::size_t total = 0;
  for (const Item* item : items) {
    if (item->size > kMostSmallBytes - total) return false;
    total += item->size;
  }
  const std::shared_ptr<std::byte> slot = take_slot(*items.front()->gpu);
  if (!slot) return false;
  copy_to_host(items, slot);
  host_copies().downloaded.fetch_add(total, std::memory_order_relaxed);
  return true;
}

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
  copy_to_host(items, allocate_spill(*items.front()->gpu, total));
}

// The memory is pinned. A copy into any other would block this thread until the stream got there.
void Copier::copy_to_host(std::span<Item* const> items, const std::shared_ptr<std::byte>& memory) {
  std::byte* next = memory.get();
  for (Item* item : items) {
    std::byte* const to = std::exchange(next, next + spilled_size(*item));
    copy_alone(*item, to, keep_both_ends(*item, memory));
    *item = {.gpu = item->gpu, .data = to, .size = item->size, .owner = memory, .is_spilled = true};
  }
}

Stream Copier::keep_both_ends(const Item& item, const std::shared_ptr<const void>& target) {
  Stream stream = stream_of_(*item.gpu);
  copied_.cover(*item.gpu, stream);
  copied_.keep(item.owner);
  copied_.keep(target);
  return stream;
}

}  // namespace tensorcall::transport::cuda
