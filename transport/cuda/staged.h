// The device buffers of an outgoing frame, once they lie in the pool's memory. The user's own is never
// exported: a handle would expose the whole allocation around it, and some allocators have none.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include <tensorcall/frame.h>

#include "transport/cuda/fence.h"
#include "transport/cuda/pool.h"
#include "transport/cuda/streams.h"

namespace tensorcall::transport::cuda {

// The storage of all of them.
struct Staged final : detail::Storage {
  enum class Grant : std::uint8_t { copy, gift, share };

  struct Item {
    Gpu& gpu() const noexcept { return range->segment().gpu(); }
    Access access() const noexcept { return grant == Grant::share ? Access::read : Access::write; }

    std::shared_ptr<const Range> range;
    std::byte* data = nullptr;
    std::size_t size = 0;
    Grant grant = Grant::copy;
  };

  // The frame must have been through `stage`.
  static Staged& in(const Frame& frame) noexcept;

  // The bytes are there once this has passed.
  Fence written;
  // In the frame's order.
  std::vector<Item> items;
  // The stream of the first. Frames of one stream become ready in order.
  std::pair<Gpu*, Stream> lane;
};

// Queues a copy of each device buffer on the current stream, unless it is given or shared, and makes the
// frame refer to the copies. So whatever the caller queues next may change or free the originals.
void stage(Frame& frame, Pool& pool, const FindStream& find_stream);

}  // namespace tensorcall::transport::cuda
