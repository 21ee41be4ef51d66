// The state that the parts of the membership protocol share. For the membership's thread.
#pragma once

#include <tuple>

#include "agents/membership/event_queue.h"
#include "agents/peers/peer_links.h"
#include "agents/rendezvous/rendezvous.h"

namespace tensorcall::agents {

struct MembershipContext {
  const Options& options() const noexcept { return rendezvous.options; }
  const core::Logger& logger() const noexcept { return rendezvous.engine->logger(); }
  const MemberInfo& self() const noexcept { return *roster.at(rank); }

  // Changes the roster, and tells those who use it.
  void list(const MemberInfo& info) const {
    const int changed = info.rank;
    roster.set(info, [&] { peers.on_member_change(*roster.find(changed)); });
  }

  RendezvousContext rendezvous;
  std::shared_ptr<EventQueue> events;
  Roster& roster;
  PeerLinks& peers;
  // For control links to a coordinator or a follower, and for those to a relay.
  Dialler dialler;
  Dialler relay_dialler;
  int rank = -1;
};

// The most senior member that is present coordinates. That goes by rank, but one that others cannot dial
// would be of no use.
inline bool is_senior(const MemberInfo& one, const MemberInfo& other) noexcept {
  const auto place = [](const MemberInfo& each) {
    return std::tuple(each.rank != 0 && !each.can_be_dialled(), each.rank);
  };
  return place(one) < place(other);
}

// Whether a search for its seniors, in the order of ranks, can end at `rank`.
inline bool is_senior_to_all_from(const MemberInfo& member, int rank) noexcept {
  return rank >= member.rank && (member.rank == 0 || member.can_be_dialled());
}

}  // namespace tensorcall::agents
