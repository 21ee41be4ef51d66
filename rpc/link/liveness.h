// Whether a link's peer is still there, and its leaving in good order. Thread-safe, except as said.
#pragma once

#include "core/os/clock.h"

namespace tensorcall::rpc {

class Link;

class Liveness {
 public:
  static constexpr const char* kLeaving = "the peer is leaving the group";

  explicit Liveness(Link& link) noexcept : link_(link) {}

  // Sends a heartbeat, or closes the link if the peer's silence adds up to `timeout`.
  void beat(Duration elapsed, Duration timeout) noexcept;
  // Has the peer start no more calls. Call it until it returns true, which it does once those it made have
  // ended.
  bool drain() noexcept;
  // Whether the peer has asked that of this agent.
  bool peer_is_leaving() noexcept;

  // The rest need the link's lock.

  bool takes_calls() const noexcept { return !peer_is_leaving_; }
  void on_bytes() noexcept { has_heard_ = true; }
  void on_leaving();
  void on_drained() noexcept { peer_is_drained_ = true; }

 private:
  Link& link_;
  // Whether anything has come since the last beat. A new link gets the benefit of the doubt.
  bool has_heard_ = true;
  Duration silence_{};
  bool peer_is_leaving_ = false;
  bool peer_is_drained_ = false;
};

}  // namespace tensorcall::rpc
