// The traces of one run, on one clock.
#pragma once

#include <filesystem>
#include <vector>

#include "cli/trace/trace_file.h"

namespace tensorcall::cli {

struct TracedRank {
  // Each span comes as one event, and what has never ended does so with the file, marked "unfinished".
  void read(const std::function<void(Json& event)>& visit) const;

  TraceFile file;
  bool is_whole = true;
  // By its own clock.
  double first = 0;
  double last = 0;
  // Added to that, it gives the time since the run began.
  double shift = 0;
};

// Of folders, which stand for the latest run in them, or of files. Sorted by rank. Says on standard error
// what it leaves out. Throws std::runtime_error.
std::vector<TracedRank> read_run(const std::vector<std::filesystem::path>& paths);

}  // namespace tensorcall::cli
