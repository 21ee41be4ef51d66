// What the parts of a member's membership all work with. For the membership's thread.
#pragma once

#include <tuple>

#include "agents/membership/event_queue.h"
#include "agents/peers/peer_links.h"
#include "agents/rendezvous/rendezvous.h"

namespace tensorcall::agents {

struct Seat {
  const Options& options() const noexcept { return meeting.options; }
  const core::Logger& logger() const noexcept { return meeting.engine->logger(); }
  const Listing& self() const noexcept { return *roster.at(rank); }

  // Changes the roster, and tells those who use it.
  void list(const Listing& listing) const {
    const int changed = listing.rank;
    roster.set(listing, [&] { peers.on_listing(*roster.find(changed)); });
  }

  Meeting meeting;
  std::shared_ptr<Mailbox> mailbox;
  Roster& roster;
  Peers& peers;
  // For control links.
  Dialler dialler;
  int rank = -1;
};

// The most senior member that is present coordinates. That goes by rank, but one that others cannot dial
// would be of no use.
inline bool is_senior(const Listing& one, const Listing& other) noexcept {
  const auto place = [](const Listing& each) {
    return std::tuple(each.rank != 0 && !each.can_be_dialled(), each.rank);
  };
  return place(one) < place(other);
}

}  // namespace tensorcall::agents
