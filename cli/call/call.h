// `tensorcall call`: one call of a member's function, from a shell.
#pragma once

#include <string>
#include <vector>

#include "cli/common/group_address.h"

namespace tensorcall::cli {

struct CallPlan {
  Target target;
  std::string job_id;
  // A rank if it is all digits, and otherwise a name.
  std::string peer;
  std::string function;
  // As JSON.
  std::vector<std::string> arguments;
  bool is_stream = false;
  // Seconds, or 0 for the default.
  double timeout = 0;
};

// Prints the result as one line of JSON, or each item of a stream as one.
void run_call(const CallPlan& plan);

// Tells an argument from the name of a function.
bool is_json(const std::string& word);

}  // namespace tensorcall::cli
