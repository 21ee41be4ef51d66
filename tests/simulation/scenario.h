// What a seed decides before the run begins: which features it crosses, and the group's settings.
#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <string>
#include <string_view>

#include <tensorcall/options.h>

#include "tests/simulation/kernel.h"

namespace tensorcall::simulation {

// docs/simulation.md says what each one adds.
enum class Feature : std::uint8_t {
  serial,
  references,
  serial_references,
  serial_callbacks,
  async_callbacks,
  small_credit,
  small_backlog,
  few_handlers,
  sends,
  streams,
  actors,
  batching,
  cancellation,
  deadlines,
  retries,
  collectives,
  late_ranks,
  blocked_handlers,
  elastic,
  reordering,
  resets,
  partitions,
  freezes,
  deaths,
};

inline constexpr auto kFeatureNames =
    std::to_array<std::string_view>({"serial",           "references",      "serial_references",
                                     "serial_callbacks", "async_callbacks", "small_credit",
                                     "small_backlog",    "few_handlers",    "sends",
                                     "streams",          "actors",          "batching",
                                     "cancellation",     "deadlines",       "retries",
                                     "collectives",      "late_ranks",      "blocked_handlers",
                                     "elastic",          "reordering",      "resets",
                                     "partitions",       "freezes",         "deaths"});

using Features = std::bitset<kFeatureNames.size()>;

// Ways in which the network or the members can break what the checks assume, to show that those notice.
enum class Sabotage : std::uint8_t {
  none,
  duplicate,
  drop,
  corrupt,
  delay,
  late_rank,
  concurrent_actors,
  large_batches,
  early_batches
};
inline constexpr auto kSabotageNames =
    std::to_array<std::string_view>({"none", "duplicate", "drop", "corrupt", "delay", "late_rank",
                                     "concurrent_actors", "large_batches", "early_batches"});

inline constexpr int kMostRanks = 4;
inline constexpr Duration kHeartbeatTimeout = 1s;
inline constexpr Duration kEvictionTimeout = 1s;
// Within this time after a fault has ended, the group must be whole again.
inline constexpr Duration kRecoveryTime = 1500ms;
// This is longer than all the work and all the faults of any run together, so no call may reach it.
inline constexpr Duration kCallTimeout = 40s;
inline constexpr Time kTimeLimit = 300s;

struct Scenario {
  // Each seed leaves out some more features, since one can hide the faults of another.
  Scenario(Random& random, Features without, Sabotage sabotage);

  bool has(Feature feature) const { return features[static_cast<std::size_t>(feature)]; }
  // Whether no blocking call can end while its handler still runs.
  bool keeps_callers_waiting() const {
    return faults == 0 && !has(Feature::deadlines) && !has(Feature::elastic);
  }
  std::string describe() const;

  Features features;
  Sabotage sabotage;

  int ranks;
  // In an elastic group, the ranks from this one on join later.
  int founders;
  bool failover;
  std::uint64_t credit_bytes;
  std::uint64_t backlog_bytes;
  int max_running_handlers;
  Batch batch;

  bool spins;
  // Whether the workers are scheduled as for Python's handlers.
  bool shares_lock;
  int faults;
  // Whether the members wait for all calls and faults to end before they shut down.
  bool settles;
  Duration longest_work;

  Duration longest_delay;
  // A rank's frames to the next rank take this much longer, so that those which go round overtake them.
  Duration slow_way_delay;
  bool holds_frames;
  // How many frames a connection takes before its peer reads.
  std::size_t window;
  bool has_descriptors;
  // The least time between two connections that one port accepts.
  Duration accept_interval{};
};

}  // namespace tensorcall::simulation
