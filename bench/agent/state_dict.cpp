// An echo of a real model's state dict, in each mode that can carry it.
#include <stdexcept>

#include "bench/agent/scenarios.h"
#include "examples/mobilenet.h"

namespace tensorcall::bench {

AgentScenario value_echo(const char* section, Mode mode, Value (*make)(std::size_t size),
                         std::vector<std::size_t> sizes) {
  const auto serve = [=](ProcessGroupAgent& agent, std::size_t size) {
    agent.serve("echo", [own = make(size)](const Value& /*request*/) { return own; }, {.mode = mode});
  };
  const auto measure = [=](ProcessGroupAgent& agent, const Trial& trial) {
    const Value request = make(trial.bytes);
    const Caller caller = agent.with_options({.mode = mode});
    Value reply;
    Sampler sampler(trial.duration);
    while (!sampler.done()) {
      sampler.start();
      reply = {};
      reply = caller.call(kServer, "echo", request);
      sampler.stop();
    }
    if (reply != request) throw std::runtime_error("the tensors that arrived are not the server's");
    return counters_of(sampler.latency());
  };
  return {section, "tensorcall_" + std::string(to_string(mode)), serve, measure, std::move(sizes)};
}

std::vector<AgentScenario> state_dict_scenarios() {
  // Only a label. Building the model to count them would cost every other scenario's processes too.
  constexpr std::size_t kModelBytes = 14'156'352;
  const auto with = [&](Mode mode) {
    return value_echo("state_dict", mode, [](std::size_t) { return examples::mobilenet_state_dict(); },
                      {kModelBytes});
  };
  return {with(Mode::tensor_zip), with(Mode::pickle)};
}

}  // namespace tensorcall::bench
