// Runs each of tensorcall's scenarios over each transport.
#include <stdexcept>

#include <fmt/core.h>

#include "bench/agent/scenarios.h"
#include "bench/harness/loopback.h"

namespace tensorcall::bench {
namespace {

Options member_options(int rank, int clients, const std::string& transport, int port) {
  return {.rank = rank,
          .world_size = clients + 1,
          .master_addr = "127.0.0.1",
          .rendezvous_port = port,
          .transports = {transport}};
}

template <class AddFunctions>
void run_server(int clients, const std::string& transport, AddFunctions add_functions) {
  const cli::Descriptor reservation = tcp_socket();
  const int port = reserve_port(reservation);
  ProcessGroupAgent agent(member_options(kServer, clients, transport, port));
  add_functions(agent);
  announce(std::to_string(port));
  agent.join();
  agent.shutdown();
}

Scenario over(const std::string& transport, const Load& load) {
  return under(
      load, transport + "/tensorcall", [=](std::size_t) { run_server(load.clients, transport, serve_load); },
      [=](const std::string& address, int client, Meter& meter) {
        ProcessGroupAgent agent(member_options(1 + client, load.clients, transport, std::stoi(address)));
        agent.join();
        drive_load(agent, load.in_flight, meter);
      });
}

Scenario over(const std::string& transport, const AgentScenario& scenario) {
  const auto serve = [=](std::size_t bytes) {
    run_server(1, transport, [&](ProcessGroupAgent& agent) { scenario.serve(agent, bytes); });
  };
  const auto measure = [=](const Trial& trial) {
    ProcessGroupAgent agent(member_options(1, 1, transport, std::stoi(trial.address)));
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
  std::vector<Scenario> scenarios = {join_scenario()};
  for (const char* transport : {"shm", "tcp"}) {
    for (const auto& section :
         {echo_scenarios(), capture_scenarios(), first_scenarios(), idle_scenarios(), memory_scenarios(),
          overtaking_scenarios(), scaling_scenarios(), state_dict_scenarios()}) {
      for (const AgentScenario& scenario : section) scenarios.push_back(over(transport, scenario));
    }
    for (const Load& load : {kPipelined, kCrowd}) scenarios.push_back(over(transport, load));
    scenarios.push_back(after_silence(over(transport, echo_scenarios().front())));
  }
  for (const AgentScenario& scenario : warm_scenarios()) scenarios.push_back(over("shm", scenario));
  scenarios.push_back(over("tensorpipe", echo_scenarios().front()));
  return run_program(argc, argv, scenarios);
}
