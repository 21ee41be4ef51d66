// Stands in for a list of ranges in a system call, with the short ones side by side in memory of its own. The
// kernel takes longer to begin a range than it takes to copy such a one here. Not thread-safe.
#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <span>
#include <vector>

#include <tensorcall/buffer.h>

namespace tensorcall::transport {

class PackedSpans {
 public:
  // Both return the ranges for the system call, which last until the next call here. They stand for as many
  // of the first `spans` as a system call takes.
  std::span<const iovec> for_writing(std::span<const iovec> spans);
  std::span<const iovec> for_reading(std::span<const iovec> spans);
  // Follows a read of `size` bytes into what stood for those `spans`.
  void scatter(std::span<const iovec> spans, std::size_t size) const noexcept;

 private:
  // It is empty if the last list had too few short ranges to be worth packing.
  std::vector<iovec> packed_;
  Buffer room_;
};

}  // namespace tensorcall::transport
