// The core's log lines, for Python's `logging`. Thread-safe.
#pragma once

#include <memory>
#include <string_view>

#include <tensorcall/options.h>

#include "rpc/scheduler.h"

namespace tensorcall::python {

// Called without the GIL. The threads that move bytes must not wait for it, so their lines go as tasks to the
// scheduler, which is null while the agent is being made.
void log_line(const std::shared_ptr<rpc::Scheduler>& scheduler, LogLevel level, std::string_view line);

}  // namespace tensorcall::python
