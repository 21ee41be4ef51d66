// The echo over tensorcall, written as a user would: a tensor view each way, and default options.
#pragma once

#include <cstddef>

#include <tensorcall/agent.h>

#include "cli/bench/echo.h"

namespace tensorcall::bench {

// For one client that makes one call at a time.
void serve_tensor_echo(ProcessGroupAgent& agent);

Latency measure_tensor_echo(ProcessGroupAgent& agent, int server, std::size_t bytes, EchoRun run);

}  // namespace tensorcall::bench
