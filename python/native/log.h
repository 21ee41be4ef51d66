// The core's log lines, for Python's `logging`. Thread-safe.
#pragma once

#include <string_view>

#include <tensorcall/options.h>

#include "python/native/gil_task_queue.h"

namespace tensorcall::python {

// Called without the GIL. The threads that move bytes must not wait for it, so their lines go as tasks.
void log_line(GilTaskQueue& tasks, LogLevel level, std::string_view line);

}  // namespace tensorcall::python
