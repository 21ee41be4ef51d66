// How an agent gets into its group. It runs on the thread that is in `join`, as plain sequential code.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "agents/membership/relay_link.h"

namespace tensorcall::agents {

struct Joined {
  // With this member.
  std::vector<MemberInfo> members;
  // This member's address for rank 0's machine.
  std::string home;
  // To rank 0, or from all the others, with the rank at the other end.
  std::map<LinkPtr, int> links;
  // On rank 0 of an elastic group: where others go on joining.
  std::unique_ptr<Listener> listener;

  // In an elastic group: the roster's version, and the relay that sends its updates, if there is one.
  wire::RosterPosition position;
  std::unique_ptr<RelayLink> relay;
  // The message with the roster, if other members of a fixed group may fetch it from this one.
  std::string roster_to_relay;
};

// How long a member whose join has timed out waits for rank 0's answer to that.
inline constexpr Duration kLastWord = std::chrono::seconds(1);

// Both throw JoinError or TimeoutError.
Joined found_group(const RendezvousContext& rendezvous, const std::shared_ptr<EventQueue>& events,
                   const MemberInfo& self, core::Time deadline);
Joined enter_group(const MembershipContext& context, const MemberInfo& self, core::Time deadline);

// Why rank 0 cannot take that member at all, or nothing.
std::optional<std::string> objection_to(const wire::Join& join, const Options& options);
MemberInfo info_for(const wire::Join& join, int rank, const ControlPeer& control_peer);

// Such as "ranks 1, 4 and 30 more".
std::string describe_ranks(const std::set<int>& ranks);

}  // namespace tensorcall::agents
