// A run as one page of HTML, which loads nothing and has no script.
#pragma once

#include <ostream>
#include <vector>

#include "cli/trace/trace_set.h"

namespace tensorcall::cli {

void write_report(std::ostream& out, const std::vector<TracedRank>& run);

}  // namespace tensorcall::cli
