// One large group, which joins, loses members and its rank 0, and shuts down. It prints what each of those
// costs the coordinator. A few ranks are real agents, and the rest are stand-ins. A process can make one run.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "tests/simulation/run.h"

namespace tensorcall::simulation {

inline constexpr int kSmallestLargeGroup = 32;
// The simulated network has one range of ports for all hosts. Each rank takes one, below the rendezvous port.
inline constexpr int kLargestGroup = 16'384;

// How stand-ins behave when others should fetch the roster from them. docs/simulation.md describes each.
enum class Relays : std::uint8_t { working, unreachable, hanging_up, silent, dying, dial_only, few };
inline constexpr auto kRelaysNames = std::to_array<std::string_view>(
    {"working", "unreachable", "hanging_up", "silent", "dying", "dial_only", "few"});

struct ScaleOptions {
  int ranks = 0;
  // How many of the ranks are real.
  int agents = 8;
  bool elastic = false;
  // Rank R begins to join after R times this.
  Duration join_interval{};
  Relays relays = Relays::working;
};

// If a check fails, this prints why and ends the process.
RunSummary run_at_scale(std::uint64_t seed, const ScaleOptions& options, bool verbose);

}  // namespace tensorcall::simulation
