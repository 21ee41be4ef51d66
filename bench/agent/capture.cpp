// What it costs that a message is a value: echoes of tensors that their sender keeps, and of views of those,
// which are not copied.
#include "bench/agent/scenarios.h"

namespace tensorcall::bench {
namespace {

enum class Sent : std::uint8_t { kept, borrowed };

Tensor as_sent(const Tensor& kept, Sent how) {
  return how == Sent::kept ? kept : Tensor::view(kept.data(), kept.dtype(), kept.shape());
}

AgentScenario echo(const char* contender, Sent request, Sent result) {
  const auto serve = [=](ProcessGroupAgent& agent, std::size_t bytes) {
    agent.serve("echo", [=, own = Tensor::empty({bytes}, DType::uint8)](const Tensor& received) {
      answer_echo(received.buffer().bytes(), own.buffer().bytes());
      return as_sent(own, result);
    });
  };
  const auto measure = [=](ProcessGroupAgent& agent, const Trial& trial) {
    const Tensor own = Tensor::empty({trial.bytes}, DType::uint8);
    Tensor reply;
    EchoRun run(trial.duration);
    while (run.start(own.buffer().bytes())) {
      reply = {};
      reply = agent.call_async<Tensor>(kServer, "echo", as_sent(own, request)).get();
      run.stop(reply.buffer().bytes());
    }
    return counters_of(run.latency());
  };
  return {"capture", contender, serve, measure, {8, 1 << 20, 64 << 20}};
}

}  // namespace

std::vector<AgentScenario> capture_scenarios() {
  return {echo("both_borrowed", Sent::borrowed, Sent::borrowed),
          echo("kept_argument", Sent::kept, Sent::borrowed), echo("kept_result", Sent::borrowed, Sent::kept)};
}

}  // namespace tensorcall::bench
