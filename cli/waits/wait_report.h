// The deadlocks of a group, its chains of waiting calls, and their Python stacks.
#pragma once

#include <cstddef>
#include <string>

#include "cli/common/json.h"

namespace tensorcall::cli {

// Whether anything waits in that result of `Observer::look`, so that another look could find something.
bool has_waits(const Json& members);

// Of two looks, one after the other. It has `deadlocks` and `waiting`, and `stacks` if those are wanted, as
// in docs/observing.md.
Json wait_report(const Json& earlier, const Json& later, bool with_stacks);

// Printable. Each of its parts starts with an empty line.
std::string wait_report_text(const Json& report, std::size_t most_chains);

// For one of the report's deadlocks: who is in it, and what to do about it.
std::string describe_deadlock(const Json& steps);
std::string remedy_for_deadlock(const Json& steps);

}  // namespace tensorcall::cli
