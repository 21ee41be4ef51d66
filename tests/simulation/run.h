// One whole run, from the members' start to their shutdown. A process can make only one.
#pragma once

#include <cstdint>

#include "tests/simulation/scenario.h"

namespace tensorcall::simulation {

struct RunOptions {
  Features without;
  Sabotage sabotage = Sabotage::none;
  bool verbose = false;
};

struct RunSummary {
  std::uint64_t schedule_hash = 0;
  int calls = 0;
  Time length{};
};

// If a check fails, this prints why and ends the process.
RunSummary run(std::uint64_t seed, const RunOptions& options);

}  // namespace tensorcall::simulation
