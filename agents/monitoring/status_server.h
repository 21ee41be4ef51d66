// The member's side of being observed, and of being traced. None of it waits for a handler's place or for
// Python.
#pragma once

#include <functional>
#include <memory>

#include "agents/config/validate_options.h"
#include "agents/group.h"

namespace tensorcall::agents {

// Observers know no job id.
inline std::string observers_group_id(const Options& options) {
  return group_id("observe", {.master_port = options.master_port});
}

// Answers each message on that connection with a report, as a pickle.
void answer_observer(const detail::Group& group, HandshakeResult result);

// On the thread that has joined. The result records the trace's counters, each time that it is called.
std::function<void()> make_sampler(core::Tracer& tracer);

}  // namespace tensorcall::agents
