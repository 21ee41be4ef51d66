// Whether a link's peer is still there, and its leaving in good order.

#include <fmt/core.h>

#include "rpc/engine.h"
#include "rpc/link/link.h"

namespace tensorcall::rpc {

using serde::Kind;

// Heartbeats go unasked, since a question would wait behind a large transfer on a slow network.
void Link::beat(Duration elapsed, Duration timeout) noexcept {
  locked([&] {
    if (!heard_) pump();
    silence_ = std::exchange(heard_, false) ? Duration::zero() : silence_ + elapsed;
    if (silence_ >= timeout) {
      shut(fmt::format("the peer {} for {:g} s (heartbeat_timeout), so it is frozen or cut off",
                       connection_ ? "has been silent" : "has not accepted a connection",
                       core::seconds(timeout)));
    } else if (connection_) {
      notify(Kind::heartbeat, 0);
    }
  });
}

// Asking again and again keeps every trace of this off the path of a call.
bool Link::drain() noexcept {
  bool is_drained = false;
  locked([&] {
    is_drained = !connection_ || peer_is_drained_;
    if (!is_drained) notify(Kind::leaving, 0);
  });
  return is_drained;
}

bool Link::peer_is_leaving() noexcept {
  bool is_leaving = false;
  locked([&] { is_leaving = peer_is_leaving_; });
  return is_leaving;
}

void Link::on_leaving() {
  peer_is_leaving_ = true;
  fail_backlog(kLeaving);
  if (is_idle()) notify(Kind::drained, 0);
}

}  // namespace tensorcall::rpc
