// Finds out whether the library has left a call waiting while nothing went on that the call depends on.
#pragma once

#include <deque>
#include <optional>

#include "tests/simulation/call.h"
#include "tests/simulation/history.h"
#include "tests/simulation/scenario.h"

namespace tensorcall::simulation {

// `call` is one of `calls`, and was under way from its start until `end`. Returns the first span of that time
// in which it waited for no reason, and for longer than the library may take.
std::optional<Span> find_needless_wait(const Scenario& scenario, const History& history,
                                       const std::deque<Call>& calls, const Call& call, Time end);

}  // namespace tensorcall::simulation
