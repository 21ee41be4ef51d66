// Copies the host memory that a frame refers to and that someone could still change, so that its message
// holds what its values held when it was made.
#pragma once

#include <cstdint>
#include <span>

#include <tensorcall/transport.h>
#include <tensorcall/value.h>

#include "core/memory/buffer_pool.h"
#include "core/memory/parallel_copy.h"
#include "core/values/own_views.h"

namespace tensorcall::rpc {

using core::may_change;

inline bool may_change(const Frame& frame) noexcept {
  for (const Frame::Part& part : frame.parts) {
    if (may_change(part.buffer)) return true;
  }
  return false;
}

// Thread-safe, and it takes no link's lock.
class Capturer {
 public:
  explicit Capturer(core::BufferPool& pool) noexcept : pool_(pool) {}

  // `frame` is the encoded `values`. What only they can reach is not copied, so they must not be used again.
  //
  // The frame is then for one connection, which may hand the copies over as they are. They lie in memory
  // from its allocator, if it has one.
  void capture_for(const Connection::Allocator& allocator, Frame& frame, std::span<const Value> values);
  // The frame may then be sent any number of times.
  void capture_for_reuse(Frame& frame, std::span<const Value> values);

 private:
  template <class Allocate>
  void capture(Frame& frame, std::span<const Value> values, Allocate allocate);

  core::BufferPool& pool_;
  core::ParallelCopier copier_;
};

}  // namespace tensorcall::rpc
