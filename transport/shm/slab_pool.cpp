#include "transport/shm/slab_pool.h"

#include <algorithm>
#include <bit>
#include <exception>
#include <iterator>

#include "core/memory/idle_budget.h"

namespace tensorcall::transport {
namespace {

// Bounds the search for an idle slab.
constexpr std::size_t kSlabsPerClass = 256;
// A training step may take a few seconds, and its slabs should still be there for the next one.
constexpr int kIdleTrims = 10;
// Each costs a descriptor, but one small tensor keeps all of it alive.
constexpr std::size_t kPackedSlab = std::size_t{256} << 10;
// Larger tensors have a slab each, which is reused the soonest, while there are fewer than this.
constexpr std::size_t kMostAlone = 32;

// Rounds up to one of four sizes per doubling.
std::size_t size_class(std::size_t size) noexcept {
  return core::round_up(size, std::max(std::bit_floor(size) / 4, core::page_size()));
}

}  // namespace

detail::Ref<SlabHold> SlabPool::acquire(std::size_t size) {
  const std::size_t capacity = size_class(size);
  const std::lock_guard lock(mutex_);
  std::vector<Entry>& entries = classes_[capacity];
  const auto idle = std::ranges::find_if(entries, [](const Entry& entry) { return entry.slab->idle(); });
  if (idle != entries.end()) idle->idle_trims = 0;
  std::shared_ptr<Slab> slab = idle != entries.end() ? idle->slab : grow(capacity);
  if (!slab) return {};
  slab->add_holds(1);
  return detail::make_ref<SlabHold>(std::move(slab), size);
}

std::shared_ptr<Slab> SlabPool::grow(std::size_t capacity) {
  forget_beyond_budget();
  auto share = quota_.take();
  if (!share) return nullptr;
  std::shared_ptr<Slab> slab;
  try {
    slab = std::make_shared<Slab>(capacity, std::move(share));
  } catch (const std::exception&) {
    return nullptr;  // Private memory and a copy do the same job.
  }
  if (std::vector<Entry>& entries = classes_[capacity]; entries.size() < kSlabsPerClass) {
    entries.push_back({slab});
    bytes_ += capacity;
  }
  return slab;
}

void SlabPool::trim() {
  std::vector<std::shared_ptr<Slab>> forgotten;
  const std::lock_guard lock(mutex_);
  for (auto& [capacity, entries] : classes_) {
    for (Entry& entry : entries) {
      if (++entry.idle_trims <= kIdleTrims) continue;
      bytes_ -= capacity;
      forgotten.push_back(std::move(entry.slab));
    }
    std::erase_if(entries, [](const Entry& entry) { return !entry.slab; });
  }
  forget_beyond_budget();
}

// Nobody says when a slab falls idle, so the budget is charged only for as long as this looks. Peers keep
// their mappings for a while, so the pages are freed here.
void SlabPool::forget_beyond_budget() {
  std::size_t charged = 0;
  for (auto& [capacity, entries] : classes_) {
    std::erase_if(entries, [&, size = capacity](const Entry& entry) {
      if (!entry.slab->idle()) return false;
      if (core::idle_budget::charge(size)) {
        charged += size;
        return false;
      }
      core::free_pages({entry.slab->data(), size}, core::Backing::shared_file);
      bytes_ -= size;
      return true;
    });
  }
  core::idle_budget::refund(charged);
}

std::optional<Buffer> SlabAllocator::allocate(std::size_t size) {
  if (size == 0) return std::nullopt;
  const std::lock_guard lock(mutex_);
  if (size < kSmallestGift) return pack(small_, size, kPackedSlab);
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
  // What can be given has its pages to itself, so that its receiver can make them private, or free them.
  const std::size_t unit = &packing == &large_ ? core::page_size() : Buffer::kAlignment;
  const std::size_t offset = std::exchange(packing.used, packing.used + core::round_up(size, unit));
  slab->add_holds(1);
  return Buffer(slab->data() + offset, size, detail::make_ref<SlabHold>(slab, size));
}

}  // namespace tensorcall::transport
