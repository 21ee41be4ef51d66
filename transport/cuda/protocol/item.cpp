#include "transport/cuda/protocol/item.h"

#include <map>

#include <fmt/core.h>

#include "transport/cuda/memory/gather.h"
#include "transport/cuda/memory/pinned.h"

namespace tensorcall::transport::cuda {
namespace {

// A GPU copies aligned memory faster. Even an empty item gets an address.
std::size_t spilled_size(const Item& item) noexcept { return core::round_up(item.size + 1, 256); }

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
