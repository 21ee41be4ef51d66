// The echo over tensorcall, written as a user would: a tensor view each way, and default options.
#pragma once

#include <cstddef>

#include <tensorcall/agent.h>

#include "cli/bench/echo.h"
#include "cli/bench/work.h"

namespace tensorcall::bench {

// For one client that makes one call at a time.
void serve_tensor_echo(ProcessGroupAgent& agent);

Latency measure_tensor_echo(ProcessGroupAgent& agent, int server, std::size_t bytes, EchoRun run);

// For any number of clients and calls of 8 bytes. The account must outlive the agent's handlers.
void serve_small_echo(ProcessGroupAgent& agent, const Work& work, WorkAccount& account);

// One blocking call to that.
void call_small_echo(const Caller& caller, int server, Meter& meter);

}  // namespace tensorcall::bench
