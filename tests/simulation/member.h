// The life of one member: it joins, runs its clients and collectives, and shuts down.
#pragma once

#include "tests/simulation/collectives.h"
#include "tests/simulation/world.h"

namespace tensorcall::simulation {

// What every agent needs in order to meet the others over the simulated network.
Options options_for(Host& host);

// Starts a process of that rank at that time. One that replaces a dead one gets no `collectives`.
void start_member(World& world, int rank, Time time, CollectiveRounds* collectives);

}  // namespace tensorcall::simulation
