// The tables of `tensorcall top`: members, waiting calls, pairs of them, and functions.
#pragma once

#include <cstddef>
#include <string>

#include "cli/common/json.h"

namespace tensorcall::cli {

// Of `Observer::look`, with rates where they are known. The rows that matter least are left out to fit.
std::string top_screen(const Json& members, const Json& wait_report, std::size_t most_lines);

}  // namespace tensorcall::cli
