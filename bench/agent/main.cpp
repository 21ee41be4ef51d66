// Runs each of tensorcall's scenarios over each transport.
#include <memory>
#include <stdexcept>

#include <fmt/core.h>

#include "bench/agent/group.h"
#include "bench/harness/silence.h"
#include "cli/bench/tensor_echo.h"

namespace tensorcall::bench {
namespace {

Scenario over(const std::string& transport, const Load& load) {
  const auto serve = [=](std::size_t /*bytes*/) {
    const PublishedAccount account;
    run_server(load.clients, transport, [&](ProcessGroupAgent& agent, const std::string& address) {
      serve_small_echo(agent, load.work, account.get());
      account.announce_with(address);
    });
  };
  return under(
      load, transport + "/tensorcall", serve, [=](const std::string& address, int client, Meter& meter) {
        ProcessGroupAgent agent(member_options(1 + client, load.clients, transport, std::stoi(address)));
        agent.join();
        drive_load(agent, load, meter);
      });
}

Scenario over(const std::string& transport, const AgentScenario& scenario) {
  const auto serve = [=](std::size_t bytes) {
    run_server(1, transport, [&](ProcessGroupAgent& agent, const std::string& address) {
      scenario.serve(agent, bytes);
      announce(address);
    });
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

Scenario over(const std::string& transport, const Silence& silence) {
  AgentScenario echo = echo_scenarios().front();
  echo.serve = [work = silence.work, account = std::make_shared<WorkAccount>()](ProcessGroupAgent& agent,
                                                                                std::size_t /*bytes*/) {
    serve_small_echo(agent, work, *account);
  };
  return after(silence, over(transport, echo));
}

}  // namespace
}  // namespace tensorcall::bench

int main(int argc, char** argv) {
  using namespace tensorcall::bench;
  std::vector<Scenario> scenarios = {join_scenario(), instructions_scenario()};
  for (const char* transport : {"shm", "tcp"}) {
    for (const auto& section :
         {echo_scenarios(), capture_scenarios(), first_scenarios(), idle_scenarios(), memory_scenarios(),
          overtaking_scenarios(), scaling_scenarios(), state_dict_scenarios(), unattended_scenarios()}) {
      for (const AgentScenario& scenario : section) scenarios.push_back(over(transport, scenario));
    }
    for (const Load& load : {kPipelined, kCrowd, kSleeping, kComputing})
      scenarios.push_back(over(transport, load));
    for (const Silence& silence : {kSilence, kSlowSilence}) scenarios.push_back(over(transport, silence));
  }
  for (const AgentScenario& scenario : warm_scenarios()) scenarios.push_back(over("shm", scenario));
  for (const char* transport : {"tensorpipe", "ucx"})
    scenarios.push_back(over(transport, echo_scenarios().front()));
  return run_program(argc, argv, scenarios);
}
