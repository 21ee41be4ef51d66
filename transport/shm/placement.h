// Takes one frame's large buffers out of the stream: those that are given or shared stay where they are, and
// the rest are copied, step by step, into one slab. Whatever cannot be placed stays in the stream.
#pragma once

#include <cstddef>
#include <span>

#include <tensorcall/frame.h>

#include "core/copy_crew.h"
#include "transport/shm/slab_directory.h"
#include "transport/shm/slab_pool.h"

namespace tensorcall::transport {

class Placement {
 public:
  // Whether the frame is worth looking at.
  static bool applies_to(const Frame& frame) noexcept;

  // The frame's memory must stay valid until `done`.
  Placement(const Frame& frame, SlabPool& pool, SlabDirectory& directory);

  // Returns how many bytes it copied.
  std::size_t copy(std::size_t most, core::CopyCrew& crew) noexcept;
  bool done() const noexcept { return next_ == copies_.size(); }

  // Adds the holds that the receiver will own, and returns the location of each buffer.
  std::span<const Location> commit() noexcept;

 private:
  using Copy = core::Copy;

  // Returns kInStream unless the buffer is given or shared, and the peer can map it where it lies.
  Location leave_in_place(std::span<const Frame::Part> parts, SlabDirectory& directory);
  void place_copies(const Frame& frame, std::size_t bytes, SlabPool& pool, SlabDirectory& directory);

  detail::SmallVector<Location, 4> locations_;
  // The slab of each placed buffer. The frame keeps alive those that were not copied into.
  detail::SmallVector<Slab*, 4> slabs_;
  detail::Ref<SlabHold> hold_;
  detail::SmallVector<Copy, 4> copies_;
  std::size_t next_ = 0;
  bool bypass_cache_ = false;
};

}  // namespace tensorcall::transport
