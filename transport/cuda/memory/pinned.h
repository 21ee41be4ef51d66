// Chunks of pinned host memory, which a GPU copies to and from at full speed and without the host's help.
// The process keeps as many as it has needed at once.
#pragma once

#include <optional>
#include <string>

#include <tensorcall/buffer.h>

#include "transport/cuda/protocol/peer_config.h"
#include "transport/cuda/protocol/task_inbox.h"

namespace tensorcall::transport::cuda {

// What a connection moves in one turn.
inline constexpr std::size_t kChunkBytes = std::size_t{1} << 20;

// One connection's way to them. Pinning may wait for the GPU, so it is done elsewhere. Calls must not
// overlap.
class PinnedSupply {
 public:
  PinnedSupply(std::shared_ptr<TaskInbox> inbox, const PeerConfig& config) noexcept
      : inbox_(std::move(inbox)), config_(config) {}

  // `size` is at most kChunkBytes, and every GPU can use the result. If there is no spare one, it orders one.
  // Throws DeviceError if the last order has failed.
  std::optional<Buffer> take(Gpu& gpu, std::size_t size);
  // The inbox ends that.
  bool is_waiting() const noexcept { return is_waiting_; }

 private:
  const std::shared_ptr<TaskInbox> inbox_;
  const PeerConfig& config_;
  bool is_waiting_ = false;
  std::string failure_;
};

bool is_pinned(const Buffer& buffer) noexcept;

// A small message's tensors wait in one slot until their stream has copied them there.
inline constexpr std::size_t kSlotBytes = std::size_t{36} << 10;

// Null if the process has no free slot. The first call pins them all. Thread-safe.
std::shared_ptr<std::byte> take_slot(Gpu& gpu);

// Pinned memory of any size, for what a GPU has no room for. It is freed after its last use. Throws
// DeviceError.
std::shared_ptr<std::byte> allocate_spill(Gpu& gpu, std::size_t size);

}  // namespace tensorcall::transport::cuda
