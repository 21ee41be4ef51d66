// How far a generator may run ahead of its consumer. Both ends of a stream go by this.
#pragma once

#include <algorithm>
#include <cstdint>

namespace tensorcall::rpc {

// No more items are made in vain than the consumer has taken, beyond the first few.
constexpr std::uint64_t items_ahead(std::uint64_t taken) noexcept {
  return std::clamp<std::uint64_t>(taken, 16, 1024);
}

// Two items may always be ahead, however large, so that one is made while the other travels.
inline constexpr std::uint64_t kBytesAhead = std::uint64_t{8} << 20;

// For each caller. A paused generator holds no credit, so this is what bounds their memory and threads.
inline constexpr int kMostStreams = 1024;

}  // namespace tensorcall::rpc
