// The functions and the class that every member serves, with a handler for each way of answering a call.
#pragma once

#include "tests/simulation/world.h"

namespace tensorcall::simulation {

void serve_functions(Process& process);

}  // namespace tensorcall::simulation
