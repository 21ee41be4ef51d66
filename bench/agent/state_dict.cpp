// An echo of a real model's state dict, in each mode that can carry it.
#include <stdexcept>

#include "bench/agent/scenarios.h"
#include "examples/mobilenet.h"

namespace tensorcall::bench {
namespace {

// Only a label. Building the model to count them would cost every other scenario's processes too.
constexpr std::size_t kModelBytes = 14'156'352;

AgentScenario state_dict_echo(Mode mode) {
  const auto serve = [mode](ProcessGroupAgent& agent, std::size_t /*bytes*/) {
    agent.serve("echo", [own = examples::mobilenet_state_dict()](const Value& /*request*/) { return own; },
                {.mode = mode});
  };
  const auto measure = [mode](ProcessGroupAgent& agent, const Trial& trial) {
    const Value request = examples::mobilenet_state_dict();
    const Caller caller = agent.with_options({.mode = mode});
    Value reply;
    Sampler sampler(trial.duration);
    while (!sampler.done()) {
      sampler.start();
      reply = {};
      reply = caller.call(kServer, "echo", request);
      sampler.stop();
    }
    if (reply != request) throw std::runtime_error("the state dict that arrived is not the server's");
    return counters_of(sampler.latency());
  };
  return {"state_dict", "tensorcall_" + std::string(to_string(mode)), serve, measure, {kModelBytes}};
}

}  // namespace

std::vector<AgentScenario> state_dict_scenarios() {
  return {state_dict_echo(Mode::tensor_zip), state_dict_echo(Mode::pickle)};
}

}  // namespace tensorcall::bench
