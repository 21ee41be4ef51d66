// The connection of an agent to itself: what is sent on it is received on it.
#pragma once

#include <deque>
#include <list>

#include <tensorcall/transport.h>

#include "core/memory/buffer_pool.h"
#include "core/memory/copy_list.h"

namespace tensorcall::transport {

class SelfConnection final : public Connection {
 public:
  explicit SelfConnection(core::BufferPool& pool) : pool_(pool) {}

  // Copies like any other transport, so that a call to oneself behaves like a call to a peer.
  bool send(Frame& frame, bool more) override;
  bool flush(std::vector<Frame>& finished) override;
  Step receive(Frame& frame, const Intake& intake) override;
  void detach(std::uint64_t ticket) override;
  bool detach_some(std::uint64_t ticket) override;
  bool cancel(std::uint64_t ticket, std::vector<Frame>& finished) override;
  Wakeup arm(const Waker& /*waker*/) override { return {.now = !frames_.empty() || !held_.empty()}; }
  Traffic traffic() const override { return {bytes_, bytes_}; }

 private:
  struct Copying {
    Frame original;
    Frame copy;
    core::CopyList copies;
  };

  // Returns whether the copy is complete, and has arrived.
  bool step(Copying& copying);
  std::list<Copying>::iterator find(std::uint64_t ticket);

  core::BufferPool& pool_;
  core::ParallelCopier copier_;
  std::list<Copying> held_;
  std::deque<Frame> frames_;
  std::uint64_t bytes_ = 0;
};

}  // namespace tensorcall::transport
