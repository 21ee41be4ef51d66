// How the members of a fixed group get their first roster. In a large group, rank 0 sends it to a few, and
// has each member that confirms it serve a few more. So only a member that has just answered becomes a relay,
// and nobody depends on one that has failed. Rank 0 itself serves those for whom no relay has room, those
// whose relay fails, and all that are left if the confirmations stop. A newcomer to an elastic group fetches
// its roster in the same way, from the relay that roster_tree.h gives it. For the thread that is in `join`.
#pragma once

#include "agents/membership/context.h"
#include "agents/membership/join.h"

namespace tensorcall::agents {

// For rank 0. Returns once each member has the roster, has been sent it or has gone.
void distribute_roster(const Options& options, EventQueue& events, const Joined& joined, core::Time deadline);

// For the others, whose `joined` lists only themselves so far. Both throw JoinError, and the second also
// TimeoutError. It returns the roster, or nothing if the group is elastic and rank 0 has gone.
void accept_roster(Event event, Joined& joined);
std::optional<Event> fetch_roster(const MembershipContext& context, const wire::FetchRoster& order,
                                  Joined& joined, core::Time deadline);

}  // namespace tensorcall::agents
