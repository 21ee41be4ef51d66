// A process between the launcher and a rank that may be restarted. What a failed rank leaves behind may hold
// its GPU, its ports or its name in the group, so it must go first. The launcher cannot tell whose orphan a
// process is, but a supervisor adopts those of one rank only.
#pragma once

#include "cli/run/signal_queue.h"

namespace tensorcall::cli {

// Forks, and returns in the child, which is to become the rank. The parent closes `error_pipe` and its other
// descriptors, waits for the rank, stops its descendants if it has failed, and then ends as the rank did.
// Returns false, with errno set, if it cannot fork.
bool fork_under_supervisor(const SignalQueue& signals, int error_pipe) noexcept;

}  // namespace tensorcall::cli
