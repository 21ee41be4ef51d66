// The copies of one message, which can be made a step at a time. Together they decide whether the cache is of
// any use. Calls must not overlap.
#pragma once

#include <cstddef>
#include <limits>
#include <span>

#include <tensorcall/detail/small_vector.h>

#include "core/memory/parallel_copy.h"

namespace tensorcall::core {

class CopyList {
 public:
  static constexpr std::size_t kAll = std::numeric_limits<std::size_t>::max();

  // Before the first `run`. Returns the end of the destination.
  std::byte* add(std::span<const std::byte> from, std::byte* to);
  // Returns how many bytes it copied.
  std::size_t run(std::size_t most, ParallelCopier& copier) noexcept;
  bool done() const noexcept { return next_ == copies_.size(); }

 private:
  detail::SmallVector<Copy, 4> copies_;
  std::size_t next_ = 0;
  std::size_t total_ = 0;
};

}  // namespace tensorcall::core
