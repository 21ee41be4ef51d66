// The CPU that two agents use once their calls stop.
#include <chrono>
#include <ctime>
#include <system_error>
#include <thread>

#include "bench/agent/scenarios.h"
#include "cli/bench/tensor_echo.h"
#include "cli/run/system.h"

namespace tensorcall::bench {
namespace {

constexpr Seconds kWindow{2};

// Of all the process's threads, in the kernel too.
Seconds cpu_time(pid_t process) {
  clockid_t clock{};
  if (const int error = ::clock_getcpuclockid(process, &clock); error != 0) {
    throw std::system_error(error, std::generic_category(), "clock_getcpuclockid");
  }
  timespec time{};
  cli::check(::clock_gettime(clock, &time), "clock_gettime");
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

void serve_idly(ProcessGroupAgent& agent, std::size_t /*bytes*/) { serve_tensor_echo(agent); }

// The window opens at the last reply, so whatever spinning follows a call counts.
Counters measure_idle(ProcessGroupAgent& agent, const Trial& trial) {
  measure_tensor_echo(agent, kServer, trial.bytes, EchoRun(trial.duration));
  const Seconds client = cpu_time(::getpid());
  const Seconds server = cpu_time(trial.server);
  std::this_thread::sleep_for(kWindow);
  return {{"client_percent", 100 * (cpu_time(::getpid()) - client) / kWindow},
          {"server_percent", 100 * (cpu_time(trial.server) - server) / kWindow}};
}

}  // namespace

std::vector<AgentScenario> idle_scenarios() {
  return {{"idle", "tensorcall", serve_idly, measure_idle, {8}}};
}

}  // namespace tensorcall::bench
