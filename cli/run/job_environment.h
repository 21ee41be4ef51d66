// The variables through which the ranks of one job find and trust each other.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "cli/run/launch.h"
#include "cli/run/system.h"

namespace tensorcall::cli {

using Variables = std::map<std::string, std::string>;

// A MASTER_PORT that this picks stays reserved for as long as this lives.
class JobEnvironment {
 public:
  explicit JobEnvironment(const Job& job);

  // What to add to the launcher's own environment.
  Variables of_rank(int rank) const;

 private:
  int reserve_port();

  Variables common_;
  std::optional<Descriptor> reservation_;
};

}  // namespace tensorcall::cli
