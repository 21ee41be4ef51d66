// The measurements of tensorcall itself. They use the public interface and default options.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include <tensorcall/tensorcall.h>

#include "bench/harness/load.h"

namespace tensorcall::bench {

inline constexpr int kServer = 0;

// A scenario between two joined agents, whatever their transport.
struct AgentScenario {
  std::string section;
  std::string contender;
  // Adds the server's functions.
  std::function<void(ProcessGroupAgent&, std::size_t bytes)> serve;
  std::function<Counters(ProcessGroupAgent&, const Trial&)> measure;
  std::vector<std::size_t> sizes;
};

std::vector<AgentScenario> capture_scenarios();
std::vector<AgentScenario> echo_scenarios();
std::vector<AgentScenario> first_scenarios();
std::vector<AgentScenario> idle_scenarios();
std::vector<AgentScenario> memory_scenarios();
std::vector<AgentScenario> overtaking_scenarios();
std::vector<AgentScenario> scaling_scenarios();
std::vector<AgentScenario> state_dict_scenarios();
std::vector<AgentScenario> unattended_scenarios();
std::vector<AgentScenario> warm_scenarios();
Scenario instructions_scenario();
Scenario join_scenario();

// Both sides send what `make` returns.
AgentScenario value_echo(const char* section, Mode mode, Value (*make)(std::size_t size),
                         std::vector<std::size_t> sizes);

[[noreturn]] void drive_load(ProcessGroupAgent& agent, const Load& load, Meter& meter);

}  // namespace tensorcall::bench
