// How an agent gets into its group. It runs on the thread that is in `join`, as plain sequential code.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "agents/membership/event_queue.h"
#include "agents/rendezvous/rendezvous.h"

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
};

// Both throw JoinError or TimeoutError.
Joined found_group(const RendezvousContext& rendezvous, const std::shared_ptr<EventQueue>& events,
                   const MemberInfo& self, core::Time deadline);
Joined enter_group(const RendezvousContext& rendezvous, EventQueue& events, MemberInfo self,
                   core::Time deadline);

// Why rank 0 cannot take that member at all, or nothing.
std::optional<std::string> objection_to(const wire::Join& join, const Options& options);
MemberInfo info_for(const wire::Join& join, int rank, const ControlPeer& control_peer);

// Such as "ranks 1, 4 and 30 more".
std::string describe_ranks(const std::vector<int>& ranks);

}  // namespace tensorcall::agents
