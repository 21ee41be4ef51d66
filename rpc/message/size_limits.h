// Holds a message that is being encoded against the limits of whoever will receive it.
#pragma once

#include <tensorcall/limits.h>
#include <tensorcall/options.h>

#include "serde/size_limits.h"

namespace tensorcall::rpc {

class Link;

// For a call or a reply. The link must outlive this.
//
// A first call is encoded before the handshake has told the peer's limits. They are most likely this agent's
// own, so a message within those goes ahead. Any other waits for the handshake, for at most `timeout`.
class PeerSizeLimits final : public serde::SizeLimits {
 public:
  explicit PeerSizeLimits(Link& link, Duration timeout = {}) noexcept : link_(link), timeout_(timeout) {}

  void require(std::uint64_t head_bytes, std::uint64_t buffer_count,
               std::uint64_t total_bytes) const override;

 private:
  Link& link_;
  const Duration timeout_;
};

// For a message that has no receiver yet. It may have what this agent's limits allow, or the defaults.
class AnyPeerSizeLimits final : public serde::SizeLimits {
 public:
  explicit AnyPeerSizeLimits(const Limits& own) noexcept : own_(own) {}

  void require(std::uint64_t head_bytes, std::uint64_t buffer_count,
               std::uint64_t total_bytes) const override;

 private:
  const Limits& own_;
};

}  // namespace tensorcall::rpc
