// A Location in shared memory is the number of an arena or a slab, and then an offset.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "transport/shm/side_channel.h"
#include "transport/stream/byte_stream.h"

namespace tensorcall::transport {

inline constexpr int kOffsetBits = 32;
// How many arenas and slabs a sender may have passed and not taken back.
inline constexpr std::size_t kMostPassed = 512;

// What an offset counts. A shared view cannot be moved to an aligned place, so its unit is as fine as can be.
inline std::size_t offset_unit(Note::Type type, std::size_t capacity) noexcept {
  if (type == Note::Type::arena) return core::Mapping::kPage;
  return type == Note::Type::shared_slab ? std::bit_ceil((capacity >> kOffsetBits) + 1) : Buffer::kAlignment;
}

}  // namespace tensorcall::transport
