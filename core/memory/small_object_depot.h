// The blocks that threads' caches of small objects have no room for, as in the depot of Bonwick's magazine
// allocator. A message of thousands of tensors frees that many at once. Given to `malloc`, they would go back
// to the system, and the next message would fault their pages in again. Lock-free, so a fork cannot stall it.
#pragma once

#include <cstddef>

namespace tensorcall::core::small_object_depot {

inline constexpr std::size_t kSizeClasses = 9;
inline constexpr std::size_t kSizeStep = 64;

constexpr std::size_t block_size(std::size_t size_class) noexcept { return (size_class + 1) * kSizeStep; }

// Blocks of one size class, from `::operator new`.
inline constexpr std::size_t kBatchSize = 128;

// Takes over `kBatchSize` blocks. It frees those that it has no room for, in itself or in the idle budget.
void put(std::size_t size_class, void* const* blocks) noexcept;
// Writes `kBatchSize` blocks, or returns false.
bool take(std::size_t size_class, void** blocks) noexcept;

// It keeps blocks only while it has a user, who calls `trim` regularly.
void add_user() noexcept;
void remove_user() noexcept;
// Frees the blocks that have lain idle since the call before this one.
void trim() noexcept;
std::size_t idle_bytes() noexcept;

}  // namespace tensorcall::core::small_object_depot
