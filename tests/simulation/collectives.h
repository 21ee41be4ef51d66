// The rounds of collectives that the founders of a group make beside their calls, and the checks on them.
#pragma once

#include <cstdint>
#include <vector>

#include "tests/simulation/blame.h"
#include "tests/simulation/world.h"

namespace tensorcall::simulation {

class CollectiveRounds {
 public:
  explicit CollectiveRounds(World& world);

  // Call this before the process joins.
  static void serve_blocker(Process& process);
  void take_part(Process& process);
  // For when all members have shut down.
  void check_errors() const;

 private:
  enum class Kind : std::uint8_t { barrier, broadcast, all_gather };

  struct Round {
    Kind kind;
    int root;
    int bytes;
    // All of this rank's handlers are blocked until its collective returns.
    int blocked_rank = -1;
    // This rank comes after the others have timed out. It is in time for the next round.
    int late_rank = -1;
    std::vector<Attendance> attendance;
  };

  void arrive(Process& process, int number);
  void make(Process& process, int number);
  bool gives_right_values(Process& process, int number) const;

  World& world_;
  std::vector<int> ranks_;
  std::vector<Round> rounds_;
};

}  // namespace tensorcall::simulation
