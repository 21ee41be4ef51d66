// `tensorcall doctor`: what works on this machine, and what to do about the rest.
#pragma once

#include "cli/common/group_address.h"

namespace tensorcall::cli {

struct DoctorPlan {
  Target target;
  bool json = false;
  bool stacks = false;
};

// Returns whether it has found no problem.
bool run_doctor(const DoctorPlan& plan);

}  // namespace tensorcall::cli
