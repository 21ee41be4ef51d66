// A real call between two new processes, to learn whether a transport works.
#pragma once

#include <string>
#include <vector>

namespace tensorcall::cli {

struct Probe {
  std::string transport;
  // For "cuda_ipc".
  int gpu = 0;
};

struct ProbeResult {
  // Empty if it works.
  std::string failure;
  double round_trip_seconds = 0;
  // As PeerStats has them.
  std::vector<std::string> lanes;
};

// Starts the two, which give up after a minute.
ProbeResult run_probe(const Probe& probe);

// What each of them does.
void act_in_probe(const Probe& probe);

}  // namespace tensorcall::cli
