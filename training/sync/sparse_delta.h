// The exact difference between two blocks of which few bytes differ, whatever their dtype. It lists the bits
// to flip, so it also undoes itself, and several apply in any order. docs/wire-format.md has the bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include <tensorcall/error.h>
#include <tensorcall/value.h>

#include "training/sync/box.h"
#include "training/vectorised.h"

namespace tensorcall::training {

// A flip takes two bytes, so past this a delta would be over a quarter of its block.
constexpr std::size_t most_flips(std::size_t bytes) noexcept { return bytes / 8; }

// One thread at a time. It keeps its memory from one delta to the next.
class SparseEncoder {
 public:
  // Empty if they are equal, and nothing if too many bytes differ. They are no larger than a chunk.
  std::optional<Bytes> compare(std::span<const std::byte> before, std::span<const std::byte> after);

  // The positions ascend, and `origin` is subtracted from them.
  Bytes encode(std::span<const std::int64_t> positions, const std::uint8_t* bits, std::int64_t origin);

  // One delta for a box of a chunk, from all that lead to that chunk.
  Bytes restrict(std::span<const Bytes> deltas, const Shape& chunk, const Box& box, std::size_t element_size);

 private:
  std::vector<std::uint32_t> flips_;
  std::vector<std::uint8_t> pairs_;
};

// Calls `visit(position, bits)`, at times with no bits. Throws SerializationError.
template <class Visit>
void for_each_flip(const Bytes& delta, std::size_t block_size, Visit visit) {
  const auto* const pairs = reinterpret_cast<const std::uint8_t*>(delta.data());
  const std::size_t size = delta.size();
  for (std::size_t at = 0, position = 0; at + 2 <= size; at += 2) {
    const std::size_t gap = pairs[at];
    const std::uint8_t bits = pairs[at + 1];
    position += gap << (8 * static_cast<int>(bits == 0));
    if ((gap | bits) == 0) [[unlikely]]
      position = 0;
    if (position >= block_size) [[unlikely]]
      throw SerializationError("a delta does not fit its tensor");
    visit(position, bits);
  }
}

inline void apply_sparse(const Bytes& delta, std::span<std::byte> block) {
  std::byte* const data = block.data();
  for_each_flip(delta, block.size(), [data](std::size_t at, std::uint8_t bits) {
    prefetch_ahead(data + at);
    data[at] ^= std::byte{bits};
  });
}

}  // namespace tensorcall::training
