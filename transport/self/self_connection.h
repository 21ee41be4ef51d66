// The connection of an agent to itself: what is sent on it is received on it.
#pragma once

#include <deque>

#include <tensorcall/transport.h>

#include "core/memory/buffer_pool.h"

namespace tensorcall::transport {

class SelfConnection final : public Connection {
 public:
  explicit SelfConnection(core::BufferPool& pool) : pool_(pool) {}

  // Copies like any other transport, so that a call to oneself behaves like a call to a peer.
  bool send(Frame& frame, bool more) override;
  bool flush(std::vector<Frame>& /*finished*/) override { return false; }
  Step receive(Frame& frame, const Intake& intake) override;
  void detach(std::uint64_t /*ticket*/) override {}
  Wakeup arm(const Waker& /*waker*/) override { return {.now = !frames_.empty()}; }
  Traffic traffic() const override { return {bytes_, bytes_}; }

 private:
  core::BufferPool& pool_;
  std::deque<Frame> frames_;
  std::uint64_t bytes_ = 0;
};

}  // namespace tensorcall::transport
