// Answers `tensorcall top` and `tensorcall doctor` with a member's status. It never waits for the user's
// handlers, and for Python only briefly.
#pragma once

#include <string>

#include "agents/config/validate_options.h"
#include "agents/group.h"

namespace tensorcall::agents {

// What an outsider may ask. Each answer has the roster.
inline constexpr const char* kAskForFigures = "figures";
// The figures, with Python's stacks.
inline constexpr const char* kAskForStacks = "stacks";
inline constexpr const char* kAskForRoster = "roster";

// Observers know no job id.
inline std::string observers_group_id(const Options& options) {
  return group_id("observe", {.master_port = options.master_port});
}

// Answers each message on that connection with a report, as a pickle.
void answer_observer(const detail::Group& group, HandshakeResult result);

}  // namespace tensorcall::agents
