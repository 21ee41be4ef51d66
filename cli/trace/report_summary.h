// What a report shows of one rank. Times are in seconds since the run began.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "cli/trace/notable_calls.h"
#include "cli/trace/time_split.h"
#include "cli/trace/trace_set.h"

namespace tensorcall::cli {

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
  NotableCalls calls;

 private:
  void count(const std::string& kind, const std::string& name, double seconds);
  void add_span(const Json& event, double start, double end);
  void add_flight(const Json& event, double start, double end);
  void add_split(double start, double end, const Split& split, double slice_width);
};

}  // namespace tensorcall::cli
