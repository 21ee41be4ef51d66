// Copying for data that is too large for the cache.
#pragma once

#include <cstddef>

namespace tensorcall::detail {

inline constexpr std::size_t kLargerThanCache = std::size_t{6} << 20;

// Like memcpy, but writes straight to memory without first reading the destination into the cache. memcpy
// does that too, but only when a single call is large, and a transfer is copied in steps.
void copy_around_cache(std::byte* to, const std::byte* from, std::size_t size) noexcept;

}  // namespace tensorcall::detail
