// Delivers the one-way calls that an agent has accepted, before a program ends without `shutdown`.
#pragma once

#include <memory>
#include <span>

#include "rpc/engine.h"

namespace tensorcall::agents {

// Lets peers flush their links to this agent.
void enable_flushing(rpc::Engine& engine);

// Returns once the peers have all of those calls, whether or not they have run them, and this agent has run
// its own. Or else it returns after 30 seconds or a core::Interruption. It returns false in the latter case.
bool flush_sends(std::span<const std::shared_ptr<rpc::Link>> links, int own_rank) noexcept;

}  // namespace tensorcall::agents
