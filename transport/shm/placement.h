// Takes one frame's large buffers out of the stream. Those that are given, shared or in an arena already stay
// where they are, and the rest are copied into one, step by step. Whatever cannot be placed stays in the
// stream.
#pragma once

#include <cstddef>
#include <span>

#include <tensorcall/frame.h>

#include "core/memory/copy_list.h"
#include "transport/shm/exporter.h"

namespace tensorcall::transport {

class Placement {
 public:
  // Whether the frame is worth looking at.
  static bool applies_to(const Frame& frame) noexcept;

  // The frame's memory must stay valid until `done`, and the frame itself until `commit`.
  Placement(const Frame& frame, SendArenas& arenas, Exporter& exporter);

  // Returns how many bytes it copied.
  std::size_t copy(std::size_t most, core::ParallelCopier& copier) noexcept {
    return copies_.run(most, copier);
  }
  bool done() const noexcept { return copies_.done(); }
  // Those that were copied into an arena before the frame came.
  std::size_t bytes_copied_earlier() const noexcept { return bytes_copied_earlier_; }

  // Makes the pages and holds the receiver's, and returns the location of each buffer.
  std::span<const Location> commit();

 private:
  using Parts = std::span<const Frame::Part>;

  // Each returns kInStream unless the buffer can travel that way.
  Location leave_in_arena(Parts parts, const SendArenas& arenas, Exporter& exporter);
  Location leave_in_slab(Parts parts, Exporter& exporter);
  Location copy_to_arena(Parts parts, std::size_t size, SendArenas& arenas, Exporter& exporter);
  Location lend(detail::Ref<SendPages> pages, const std::byte* data, Exporter& exporter);

  detail::SmallVector<Location, 4> locations_;
  // The frame keeps them alive.
  detail::SmallVector<Slab*, 2> slabs_;
  detail::SmallVector<detail::Ref<SendPages>, 2> pages_;
  core::CopyList copies_;
  std::size_t bytes_copied_earlier_ = 0;
};

}  // namespace tensorcall::transport
