#include "core/memory/copy_list.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include <tensorcall/detail/copy.h>

namespace tensorcall::core {

std::byte* CopyList::add(std::span<const std::byte> from, std::byte* to) {
  if (!from.empty()) copies_.push_back({from.data(), to, from.size()});
  total_ += from.size();
  return to + from.size();
}

std::size_t CopyList::run(std::size_t most, ParallelCopier& copier) noexcept {
  const bool bypasses_cache = total_ >= detail::kLargerThanCache;
  std::array<Copy, 256> pieces;
  std::size_t count = 0;
  std::size_t copied = 0;
  while (!done() && copied < most) {
    Copy& next = copies_[next_];
    const std::size_t size =
        std::min({next.size, most - copied, bypasses_cache ? ParallelCopier::kPiece : most});
    if (bypasses_cache) {
      pieces[count++] = {next.from, next.to, size};
      if (count == pieces.size()) copier.run({pieces.data(), std::exchange(count, 0)});
    } else {
      std::memcpy(next.to, next.from, size);
    }
    next = {next.from + size, next.to + size, next.size - size};
    copied += size;
    if (next.size == 0) ++next_;
  }
  if (count != 0) copier.run({pieces.data(), count});
  return copied;
}

}  // namespace tensorcall::core
