// The variables through which the ranks of one job find and trust each other.
#pragma once

#include <optional>

#include "cli/common/job_record.h"
#include "cli/run/launch.h"
#include "cli/run/system.h"

namespace tensorcall::cli {

// A MASTER_PORT that this picks stays reserved for as long as this lives, and `top` can find the job.
class JobEnvironment {
 public:
  explicit JobEnvironment(const Job& job);

  // What to add to the launcher's own environment.
  Variables of_rank(int rank, int restarts) const;

 private:
  int reserve_port();

  Variables common_;
  std::optional<Descriptor> reservation_;
  std::optional<Descriptor> record_;
};

}  // namespace tensorcall::cli
