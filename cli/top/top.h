// `tensorcall top`: a running group's figures, live.
#pragma once

#include "cli/common/group_address.h"

namespace tensorcall::cli {

struct TopPlan {
  Target target;
  double interval = 1;
  bool once = false;
  bool json = false;
  bool stacks = false;
};

// Returns when the group has ended.
void run_top(const TopPlan& plan);

}  // namespace tensorcall::cli
