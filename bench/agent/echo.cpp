// The echo, in the three ways that tensorcall can carry bytes.
#include <utility>

#include "bench/agent/scenarios.h"
#include "cli/bench/tensor_echo.h"

namespace tensorcall::bench {
namespace {

void serve_view(ProcessGroupAgent& agent, std::size_t /*bytes*/) { serve_tensor_echo(agent); }

Counters measure_view(ProcessGroupAgent& agent, const Trial& trial) {
  return counters_of(measure_tensor_echo(agent, kServer, trial.bytes, EchoRun(trial.duration, trial.pause)));
}

// Each side allocates a tensor for every call. Only the stamp is written to it: a real program would compute
// its result there, instead of in memory of its own.
void serve_give(ProcessGroupAgent& agent, std::size_t bytes) {
  agent.serve("echo", [&agent, bytes](const Tensor& request) {
    Tensor reply = agent.allocate({bytes}, DType::uint8);
    answer_echo(request.buffer().bytes(), reply.buffer().bytes());
    return give(std::move(reply));
  });
}

Counters measure_give(ProcessGroupAgent& agent, const Trial& trial) {
  Tensor request = agent.allocate({trial.bytes}, DType::uint8);
  Tensor reply;
  EchoRun run(trial.duration);
  while (run.start(request.buffer().bytes())) {
    reply = {};
    reply = agent.call<Tensor>(kServer, "echo", give(std::move(request)));
    request = agent.allocate({trial.bytes}, DType::uint8);
    run.stop(reply.buffer().bytes());
  }
  return counters_of(run.latency());
}

// A byte string alone travels payload-only, where a tensor needs a pickle to describe it.
void serve_bytes(ProcessGroupAgent& agent, std::size_t bytes) {
  agent.serve("echo", [own = std::vector<std::byte>(bytes)](const Bytes& request) mutable {
    answer_echo(request.buffer().bytes(), own);
    return Bytes::view(own);
  });
}

Counters measure_bytes(ProcessGroupAgent& agent, const Trial& trial) {
  std::vector<std::byte> request(trial.bytes);
  Bytes reply;
  EchoRun run(trial.duration);
  while (run.start(request)) {
    reply = {};
    reply = agent.call<Bytes>(kServer, "echo", Bytes::view(request));
    run.stop(reply.buffer().bytes());
  }
  return counters_of(run.latency());
}

}  // namespace

std::vector<AgentScenario> echo_scenarios() {
  return {{"echo", "tensorcall", serve_view, measure_view},
          {"echo", "tensorcall_give", serve_give, measure_give},
          {"echo", "tensorcall_bytes", serve_bytes, measure_bytes, {8}}};
}

}  // namespace tensorcall::bench
