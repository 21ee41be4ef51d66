// The device buffers of an outgoing frame, once its sender may go on or wait as it said it would. The user's
// own memory is never exported: a handle would expose the whole allocation around it, and some allocators
// have none.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "core/device/device_parts.h"
#include "transport/cuda/memory/streams.h"
#include "transport/cuda/protocol/item.h"

namespace tensorcall::transport::cuda {

// The storage of all of them. Only `detach` changes it, and only if it borrows. So the attempts of a retried
// call, which borrows nothing, can share it.
class Staged final : public detail::Storage {
 public:
  // The frame must have been through `stage`.
  static Staged& in(const Frame& frame) noexcept;

  Staged(const Frame& frame, core::Staging staging, std::shared_ptr<Pool> pool,
         const FindStream& find_stream);

  // In the frame's order.
  const std::vector<Item>& items() const noexcept { return items_; }
  // The bytes are there once this has passed. Not after an error.
  const Fence& written() const noexcept { return *written_; }
  // The stream of the first. Frames of one stream become ready in order.
  std::pair<Gpu*, Stream> lane() const noexcept { return streams_.front(); }
  // Whether the items are on the host, and travel within their message. Two processes on one GPU take turns
  // at a copy within it, and a switch between them takes far longer than a small copy to the host and back.
  bool is_inline() const noexcept { return is_inline_; }
  // Memory through which a peer on this machine can get the items that it cannot map. It may have none. If
  // the items are inline it is empty, and only serves to find out the connection's path.
  const Item* window() const noexcept { return window_.owner ? &window_ : nullptr; }
  // If there is one, the items are lost.
  const std::string& error() const noexcept { return error_; }

  // Queues copies of the borrowed items on the streams that they were staged on. Returns whether there were
  // any.
  bool detach();

 private:
  Copier begin_copies();
  void open_window();

  const std::shared_ptr<Pool> pool_;
  std::vector<std::pair<Gpu*, Stream>> streams_;
  std::unique_ptr<Fence> written_;
  std::vector<Item> items_;
  bool is_inline_ = false;
  Item window_;
  std::string error_;
};

// Makes the frame's device buffers refer to a Staged or, if they are for reuse, to copies that never change.
void stage(Frame& frame, core::Staging staging, const std::shared_ptr<Pool>& pool,
           const FindStream& find_stream);

}  // namespace tensorcall::transport::cuda
