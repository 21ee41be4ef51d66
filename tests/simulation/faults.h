// Injects a run's faults, one after another, and enters in its history what each of them may cause.
#pragma once

#include "tests/simulation/world.h"

namespace tensorcall::simulation {

void inject_faults(World& world);

}  // namespace tensorcall::simulation
