// Statistics as plain data, for Python and for observers. Keys are the members' names, and times are in
// seconds.
#pragma once

#include <tensorcall/stats.h>
#include <tensorcall/value.h>

namespace tensorcall::agents {

Value as_value(const PeerStats& stats);
Value as_value(const AgentStats& stats);

}  // namespace tensorcall::agents
