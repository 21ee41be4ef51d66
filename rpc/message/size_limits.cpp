#include "rpc/message/size_limits.h"

#include <algorithm>

#include "rpc/engine.h"
#include "serde/bytes/byte_io.h"

namespace tensorcall::rpc {

void PeerSizeLimits::require(std::uint64_t head_bytes, std::uint64_t buffer_count,
                             std::uint64_t total_bytes) const {
  if (!link_.has_peer_limits()) {
    const Limits& own = link_.engine().intake().limits;
    if (head_bytes <= own.max_metadata_bytes && total_bytes <= own.max_message_bytes) return;
    for (const core::Time deadline = core::after(timeout_);;) {
      detail::Ref<detail::Pending> change;
      link_.locked([&] {
        if (!link_.has_peer_limits() && !link_.closed()) change = link_.outgoing().next_change();
      });
      if (!change || !change->sleep(deadline - core::Clock::now())) break;
    }
  }
  if (!link_.has_peer_limits()) {
    serde::refuse(
        "the message has {} bytes, {} of them metadata. That exceeds this agent's limits.max_message_bytes "
        "or "
        "max_metadata_bytes, and the peer could not be reached to learn its own",
        total_bytes, head_bytes);
  }
  link_.peer_intake().check(head_bytes, buffer_count, total_bytes);
}

void AnyPeerSizeLimits::require(std::uint64_t head_bytes, std::uint64_t /*buffer_count*/,
                                std::uint64_t total_bytes) const {
  const auto require_within = [&](std::uint64_t bytes, std::uint64_t Limits::*limit, const char* name) {
    const std::uint64_t most = std::max(own_.*limit, Limits().*limit);
    if (bytes <= most) return;
    serde::refuse("the message needs limits.{} of {}, and it is {}: raise it here and on the receivers", name,
                  bytes, most);
  };
  require_within(total_bytes, &Limits::max_message_bytes, "max_message_bytes");
  require_within(head_bytes, &Limits::max_metadata_bytes, "max_metadata_bytes");
}

}  // namespace tensorcall::rpc
