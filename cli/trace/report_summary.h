// What a report shows of one rank. Times are in seconds since the run began.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "cli/trace/trace_set.h"

namespace tensorcall::cli {

// A rank is in the first of these that one of its threads is in.
inline constexpr std::array<const char*, 3> kActivities = {"computing", "communicating", "waiting"};
using Split = std::array<double, kActivities.size()>;

struct RankSummary {
  struct Sample {
    double time, value;
  };
  struct Total {
    std::uint64_t count = 0;
    double seconds = 0;
  };

  // Divides the run, which has that length, into that many slices.
  RankSummary(const TracedRank& rank, double length, std::size_t slice_count);

  Split in_all{};
  std::vector<Split> slices;
  std::map<std::string, std::vector<Sample>> curves;
  // Handlers, calls and the program's spans, by kind and name.
  std::map<std::pair<std::string, std::string>, Total> totals;
};

}  // namespace tensorcall::cli
