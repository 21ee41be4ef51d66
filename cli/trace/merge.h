// What `tensorcall merge` and `tensorcall report` make of traces.
#pragma once

#include <filesystem>
#include <vector>

namespace tensorcall::cli {

struct TracePlan {
  // A folder, or files.
  std::vector<std::filesystem::path> inputs;
  // Empty means a file beside the traces.
  std::filesystem::path output;
};

void run_merge(const TracePlan& plan);
void run_report(const TracePlan& plan);

}  // namespace tensorcall::cli
