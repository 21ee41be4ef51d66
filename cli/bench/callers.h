// `tensorcall bench callers`: how one server's calls a second grow with the number of its callers. Rank 0
// serves and prints, and each other rank is a caller with one 8-byte call in flight.
#pragma once

#include <string>
#include <vector>

#include "cli/bench/work.h"

namespace tensorcall::cli {

struct CallersPlan {
  // Empty means each that the agent's options allow.
  std::string transport;
  // Empty means 1, 2, 4 and so on, up to 16 or to all the callers that a launcher has started.
  std::vector<int> callers;
  bench::Work work;
  double seconds = 0.5;
  bool json = false;
};

// Acts as the rank that the environment names, or else starts them all. Returns the exit status.
int run_callers_bench(const CallersPlan& plan);

}  // namespace tensorcall::cli
