// Runs each of tensorcall's scenarios over each transport.
#include <stdexcept>

#include <fmt/core.h>

#include "bench/agent/scenarios.h"
#include "bench/harness/loopback.h"

namespace tensorcall::bench {
namespace {

Options pair_options(int rank, const std::string& transport, int port) {
  return {.rank = rank,
          .world_size = 2,
          .master_addr = "127.0.0.1",
          .rendezvous_port = port,
          .transports = {transport}};
}

Scenario over(const std::string& transport, const AgentScenario& scenario) {
  const auto serve = [=](std::size_t bytes) {
    const int port = bind_to_loopback(tcp_socket());
    ProcessGroupAgent agent(pair_options(kServer, transport, port));
    scenario.serve(agent, bytes);
    announce(std::to_string(port));
    agent.join();
    agent.shutdown();
  };
  const auto measure = [=](const Trial& trial) {
    ProcessGroupAgent agent(pair_options(1, transport, std::stoi(trial.address)));
    agent.join();
    Counters counters = scenario.measure(agent, trial);
    agent.shutdown();
    if (const std::string used = agent.stats(kServer).transport; used != transport) {
      throw std::runtime_error(fmt::format("the calls went over {} instead of {}", used, transport));
    }
    return counters;
  };
  return {fmt::format("{}/{}/{}", scenario.section, transport, scenario.contender), serve, measure,
          scenario.sizes};
}

}  // namespace
}  // namespace tensorcall::bench

int main(int argc, char** argv) {
  using namespace tensorcall::bench;
  std::vector<Scenario> scenarios;
  for (const auto& section : {echo_scenarios(), idle_scenarios(), memory_scenarios(), overtaking_scenarios(),
                              state_dict_scenarios()}) {
    for (const char* transport : {"shm", "tcp"}) {
      for (const AgentScenario& scenario : section) scenarios.push_back(over(transport, scenario));
    }
  }
  scenarios.push_back(over("tensorpipe", echo_scenarios().front()));
  return run_program(argc, argv, scenarios);
}
