// Decides whether a request may wait in the connection for more to share its write. Calls need the link's
// lock.
#pragma once

#include <cstddef>

#include "core/os/clock.h"
#include "rpc/progress/timing.h"

namespace tensorcall::rpc {

class Link;

class WriteJoining {
 public:
  bool may_join(Link& link, std::size_t calls_in_flight) const noexcept;

  void on_request(bool has_joined, core::Time time) noexcept {
    unflushed_ = has_joined ? unflushed_ + 1 : 0;
    last_request_ = time;
  }
  void on_flush() noexcept { unflushed_ = 0; }
  // A caller that began to wait at that time has its result. One that computes between its calls and their
  // results wants the peer to work meanwhile.
  void on_wait(core::Time began) noexcept {
    caller_waits_promptly_ = began - last_request_ < kUnattended / 4;
  }

 private:
  std::size_t unflushed_ = 0;
  core::Time last_request_;
  bool caller_waits_promptly_ = false;
};

}  // namespace tensorcall::rpc
