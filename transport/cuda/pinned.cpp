#include "transport/cuda/pinned.h"

#include <mutex>
#include <vector>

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

}  // namespace

Buffer allocate_pinned(Gpu& gpu, std::size_t size) {
  std::byte* data = nullptr;
  if (const std::lock_guard lock(spares().mutex); !spares().chunks.empty()) {
    data = spares().chunks.back();
    spares().chunks.pop_back();
  }
  if (data == nullptr) data = gpu.allocate_pinned(kChunkBytes);
  return {data, size, detail::make_ref<PinnedChunk>(data)};
}

bool is_pinned(const Buffer& buffer) noexcept {
  return dynamic_cast<const PinnedChunk*>(buffer.storage()) != nullptr;
}

}  // namespace tensorcall::transport::cuda
