#include "transport/cuda/memory/pinned.h"

#include <bit>
#include <mutex>
#include <vector>

#include "transport/cuda/memory/event_poller.h"

namespace tensorcall::transport::cuda {
namespace {

struct Spares {
  std::mutex mutex;
  std::vector<std::byte*> chunks;
};

// Never destroyed, since the watcher may hand one back while the process exits.
Spares& spares() {
  static auto* const kSpares = new Spares;
  return *kSpares;
}

struct PinnedChunk final : detail::Storage {
  explicit PinnedChunk(std::byte* memory) noexcept : data(memory) {}
  ~PinnedChunk() override {
    const std::lock_guard lock(spares().mutex);
    spares().chunks.push_back(data);
  }

  std::byte* const data;
};

// A bit for each. Acquire and release order one user's reads of a slot before the next one's copy into it.
constinit std::atomic<std::uint64_t> taken_slots{0};
constexpr int kSlots = 64;

}  // namespace

std::optional<Buffer> PinnedSupply::take(Gpu& gpu, std::size_t size) {
  if (const std::lock_guard lock(spares().mutex); !spares().chunks.empty()) {
    std::byte* data = spares().chunks.back();
    spares().chunks.pop_back();
    return Buffer(data, size, detail::make_ref<PinnedChunk>(data));
  }
  if (!failure_.empty()) throw DeviceError(std::exchange(failure_, {}));
  if (std::exchange(is_waiting_, true)) return std::nullopt;
  config_.run_elsewhere([this, &gpu, inbox = inbox_] {
    std::string failure;
    try {
      const PinnedChunk becomes_spare(gpu.allocate_pinned(kChunkBytes));
    } catch (const DeviceError& error) {
      failure = error.what();
    }
    inbox->post([this, failure = std::move(failure)] {
      is_waiting_ = false;
      failure_ = failure;
    });
  });
  return std::nullopt;
}

bool is_pinned(const Buffer& buffer) noexcept {
  return dynamic_cast<const PinnedChunk*>(buffer.storage()) != nullptr;
}

std::shared_ptr<std::byte> take_slot(Gpu& gpu) try {
  static std::byte* const kAll = gpu.allocate_pinned(kSlots * kSlotBytes);
  for (int slot = 0; slot != kSlots; slot = std::countr_one(taken_slots.load(std::memory_order_relaxed))) {
    const std::uint64_t bit = std::uint64_t{1} << slot;
    if ((taken_slots.fetch_or(bit, std::memory_order_acquire) & bit) != 0) continue;
    return {kAll + slot * kSlotBytes,
            [bit](std::byte*) { taken_slots.fetch_and(~bit, std::memory_order_release); }};
  }
  return nullptr;
} catch (const DeviceError&) {
  return nullptr;
}

std::shared_ptr<std::byte> allocate_spill(Gpu& gpu, std::size_t size) {
  const auto free_now = [&gpu](std::byte* memory) { gpu.free_pinned(memory); };
  const auto free_later = [free_now, lineage = core::Lineage()](std::byte* memory) {
    if (!lineage.forked()) free_elsewhere(std::shared_ptr<std::byte>(memory, free_now));
  };
  return {gpu.allocate_pinned(size), free_later};
}

}  // namespace tensorcall::transport::cuda
