// Connects the counting of references to a group: its roster, its links, and the two functions that it needs.
#pragma once

#include <memory>

#include "agents/peers/peer_links.h"

namespace tensorcall::agents {

// Before the engine starts.
void enable_references(const std::shared_ptr<rpc::Engine>& engine, const std::shared_ptr<PeerLinks>& peers,
                       const std::shared_ptr<const Roster>& roster, std::uint64_t incarnation,
                       const Options& options);

}  // namespace tensorcall::agents
