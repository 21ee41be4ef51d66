// Forming a group and ending it. Rank 0 coordinates, and every other rank keeps one control link to it.
// One thread at a time.
#pragma once

#include <cstdint>
#include <memory>

#include "agents/rendezvous.h"
#include "agents/roster.h"

namespace tensorcall::agents {

class Membership {
 public:
  virtual ~Membership() = default;

  // No host in the result is empty.
  virtual Roster join(Member self, core::Time deadline) = 0;
  // Returns once every live rank is here and the whole group is idle.
  virtual void shutdown(core::Time deadline) = 0;
};

std::unique_ptr<Membership> make_coordinator(Meeting meeting);
std::unique_ptr<Membership> make_follower(Meeting meeting);

// Returns the engine's activity once it is idle. Throws TimeoutError.
std::int64_t await_idle(rpc::Engine& engine, core::Time deadline);

}  // namespace tensorcall::agents
