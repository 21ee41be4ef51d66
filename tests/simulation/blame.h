// Checks that the errors of a collective name only ranks that were late or out of reach.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tests/simulation/history.h"

namespace tensorcall::simulation {

// This is longer than all of a run's work.
inline constexpr Duration kCollectiveTimeout = 4s;

// One rank's part in one collective.
struct Attendance {
  enum class Failure : std::uint8_t { none, timeout, peer_lost, after_restart };

  // Both stay as they are if the rank dies first.
  Span span{kNever, kNever};
  Failure failure = Failure::none;
  std::string message;
};

// `ranks` is by rank. Call this once all have left the collective, since one may pass its error on to another
// before it throws that itself.
void check_blame(const History& history, int number, const std::vector<Attendance>& ranks,
                 std::optional<int> root);

}  // namespace tensorcall::simulation
