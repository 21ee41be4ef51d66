// A hash of 128 bits that both a CPU's vector unit and a few tensor operations on a GPU compute quickly,
// which no library's hash allows. Each stripe of 32-bit words gives two dot products with fixed random keys,
// and those are folded on the host. Different bytes collide with a chance of about 2^-64, unless they were
// made to.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace tensorcall::training {

inline constexpr std::size_t kStripe = 2048;

struct Digest {
  std::uint64_t low = 0;
  std::uint64_t high = 0;

  auto operator<=>(const Digest&) const = default;  // NOLINT(modernize-use-nullptr): a false finding
};

Digest digest_of(std::span<const std::byte> bytes) noexcept;

// The same in two steps, for an accelerator. The last stripe is filled with zeros.
std::span<const std::int32_t> digest_keys() noexcept;
Digest digest_of_sums(const std::int64_t* sums, std::size_t bytes) noexcept;

}  // namespace tensorcall::training
