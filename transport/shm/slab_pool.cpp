#include "transport/shm/slab_pool.h"

#include <algorithm>
#include <bit>
#include <exception>
#include <iterator>

#include "core/buffer_pool.h"

namespace tensorcall::transport {
namespace {

constexpr std::size_t kCopyBudget = std::size_t{2} << 30;
// Bounds the search for an idle slab.
constexpr std::size_t kSlabsPerClass = 256;
// A training step may take a few seconds, and its slabs should still be there for the next one.
constexpr int kIdleTrims = 10;
// Each costs a descriptor, but one small tensor keeps all of it alive.
constexpr std::size_t kPackedSlab = std::size_t{256} << 10;
// Larger tensors have a slab each, which is reused the soonest, while there are fewer than this.
constexpr std::size_t kMostAlone = 32;

}  // namespace

detail::Ref<SlabHold> SlabPool::acquire(std::size_t size) {
  const std::size_t capacity = core::size_class(size);
  const std::lock_guard lock(mutex_);
  SizeClass& size_class = classes_[capacity];
  size_class.idle_trims = 0;
  std::shared_ptr<Slab> slab;
  for (Entry& entry : size_class.entries) {
    if (!entry.slab->idle()) continue;
    entry.idle_trims = 0;
    slab = entry.slab;
    break;
  }
  if (!slab) slab = grow(size_class, capacity);
  if (!slab) return {};
  slab->add_holds(1);
  return detail::make_ref<SlabHold>(std::move(slab));
}

std::shared_ptr<Slab> SlabPool::grow(SizeClass& size_class, std::size_t capacity) {
  const bool has_room = size_class.entries.size() < kSlabsPerClass;
  if (growth_ == Growth::on_repeat) {
    // Each further slab takes one more miss, because a receiver that keeps its tensors never repays them.
    if (++size_class.misses < size_class.entries.size() + 2) return nullptr;
    if (!has_room || bytes_ + capacity > kCopyBudget) return nullptr;
    size_class.misses = 0;
  }
  auto share = quota_.take();
  if (!share) return nullptr;
  std::shared_ptr<Slab> slab;
  try {
    slab = std::make_shared<Slab>(capacity, std::move(share));
  } catch (const std::exception&) {
    return nullptr;  // Private memory and a copy do the same job.
  }
  if (has_room) {
    size_class.entries.push_back({slab});
    bytes_ += capacity;
  }
  return slab;
}

void SlabPool::trim() {
  std::vector<std::shared_ptr<Slab>> forgotten;
  const std::lock_guard lock(mutex_);
  for (auto& [capacity, size_class] : classes_) {
    for (Entry& entry : size_class.entries) {
      if (++entry.idle_trims <= kIdleTrims) continue;
      bytes_ -= capacity;
      forgotten.push_back(std::move(entry.slab));
    }
    std::erase_if(size_class.entries, [](const Entry& entry) { return !entry.slab; });
    if (size_class.entries.empty() && ++size_class.idle_trims > kIdleTrims) size_class = {};
  }
}

std::optional<Buffer> SlabAllocator::allocate(std::size_t size) {
  if (size == 0) return std::nullopt;
  const std::lock_guard lock(mutex_);
  if (size < SlabPool::kSmallest) return pack(small_, size, kPackedSlab);
  std::erase_if(in_use_, [](const std::weak_ptr<Slab>& each) {
    const auto slab = each.lock();
    return !slab || slab->idle();
  });
  if (in_use_.size() < kMostAlone) {
    large_ = {};
    return acquire_alone(size);
  }
  // Each adds a good part of all that there is, so that any model needs few. Untouched pages cost nothing.
  std::size_t bytes = 0;
  for (const std::weak_ptr<Slab>& each : in_use_) {
    if (const auto slab = each.lock()) bytes += slab->capacity();
  }
  return pack(large_, size, std::bit_ceil(std::max(size, bytes / 8)));
}

void SlabAllocator::trim() {
  const std::lock_guard lock(mutex_);
  for (Packing* packing : {&small_, &large_}) {
    if (packing->open && packing->open->slab()->holds() == 1) *packing = {};
  }
}

std::optional<Buffer> SlabAllocator::acquire_alone(std::size_t size) {
  auto hold = pool_.acquire(size);
  if (!hold) return std::nullopt;
  const std::byte* data = in_use_.emplace_back(hold->slab()).lock()->data();
  return Buffer(data, size, std::move(hold));
}

std::optional<Buffer> SlabAllocator::pack(Packing& packing, std::size_t size, std::size_t slab_size) {
  if (!packing.open || packing.used + size > packing.open->slab()->capacity()) {
    // Dropped first, so that the pool can hand the same slab back if its tensors are gone.
    packing = {};
    packing.open = pool_.acquire(slab_size);
    if (!packing.open) return std::nullopt;
    if (&packing == &large_) in_use_.push_back(packing.open->slab());
  }
  const std::shared_ptr<Slab>& slab = packing.open->slab();
  const std::size_t offset =
      std::exchange(packing.used, packing.used + core::round_up(size, Buffer::kAlignment));
  slab->add_holds(1);
  return Buffer(slab->data() + offset, size, detail::make_ref<SlabHold>(slab));
}

}  // namespace tensorcall::transport
