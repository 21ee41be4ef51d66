// An echo of any value, in a forced mode.
#include <stdexcept>

#include "bench/agent/scenarios.h"

namespace tensorcall::bench {

AgentScenario value_echo(const char* section, Mode mode, Value (*make)(std::size_t size),
                         std::vector<std::size_t> sizes) {
  const auto serve = [=](ProcessGroupAgent& agent, std::size_t size) {
    // As with the views of the other echoes, nothing is copied before it is written.
    const auto echo = [own = make(size)](Responder<> responder, const Value&) { responder.reply(own); };
    agent.serve("echo", echo, {.mode = mode});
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

}  // namespace tensorcall::bench
