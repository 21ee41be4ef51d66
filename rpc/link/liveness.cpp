#include "rpc/link/liveness.h"

#include <utility>

#include <fmt/core.h>

#include "rpc/link/link.h"

namespace tensorcall::rpc {

using serde::Kind;

// Heartbeats go unasked, since a question would wait behind a large transfer on a slow network.
void Liveness::beat(Duration elapsed, Duration timeout) noexcept {
  link_.locked([&] {
    if (!has_heard_) link_.pump();
    silence_ = std::exchange(has_heard_, false) ? Duration::zero() : silence_ + elapsed;
    if (silence_ >= timeout) {
      link_.shut(fmt::format("the peer {} for {:g} s (heartbeat_timeout), so it is frozen or cut off",
                             link_.connection() ? "has been silent" : "has not accepted a connection",
                             core::seconds(timeout)));
    } else if (link_.connection()) {
      link_.notify(Kind::heartbeat, 0);
    }
  });
}

// Asking again and again keeps every trace of this off the path of a call.
bool Liveness::drain() noexcept {
  bool is_drained = false;
  link_.locked([&] {
    is_drained = !link_.connection() || peer_is_drained_;
    if (!is_drained) link_.notify(Kind::leaving, 0);
  });
  return is_drained;
}

bool Liveness::peer_is_leaving() noexcept {
  bool is_leaving = false;
  link_.locked([&] { is_leaving = peer_is_leaving_; });
  return is_leaving;
}

void Liveness::on_leaving() {
  peer_is_leaving_ = true;
  link_.outgoing().fail_backlog(kLeaving);
  if (link_.outgoing().is_idle()) link_.notify(Kind::drained, 0);
}

}  // namespace tensorcall::rpc
