// A member's link to the relay from which it gets the roster. For the thread that takes the events.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "agents/membership/context.h"

namespace tensorcall::agents {

// Up to this size, the coordinator sends the roster to each member, which saves them a handshake.
inline constexpr std::size_t kLargestUnrelayedGroup = 64;
inline constexpr int kServedPerRelay = 8;

// A relay may be frozen, or behind a firewall that drops packets. Members may meanwhile call those who lack
// the roster, and must not take them for frozen.
inline Duration relay_timeout(const Options& options) noexcept {
  return std::min<Duration>(std::chrono::seconds(1), options.heartbeat_timeout / 4);
}

class RelayLink {
 public:
  // It gets the reason, as a task among the events, and may destroy the RelayLink.
  using OnRefusal = std::function<void(const std::string&)>;

  // Dials the relay, and asks it for what the coordinator has ordered. No host of `relay` may be empty.
  RelayLink(const MembershipContext& context, const MemberInfo& relay, const wire::FetchRoster& order,
            OnRefusal on_refusal);
  RelayLink(const RelayLink&) = delete;
  RelayLink& operator=(const RelayLink&) = delete;
  ~RelayLink();

  // Null until the relay has been reached.
  const LinkPtr& link() const noexcept { return *link_; }

 private:
  const std::shared_ptr<LinkPtr> link_ = std::make_shared<LinkPtr>();
};

// For a member that has that version of the roster, or 0 for none.
void ask_coordinator_for_roster(const MembershipContext& context, rpc::Link& to_coordinator,
                                std::int64_t version, const std::string& reason);

}  // namespace tensorcall::agents
