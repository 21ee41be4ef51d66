#include "cli/bench/tensor_echo.h"

#include <vector>

namespace tensorcall::bench {

void serve_tensor_echo(ProcessGroupAgent& agent) {
  agent.serve("echo", [own = std::vector<std::byte>()](const Tensor& request) mutable {
    own.resize(request.nbytes());
    answer_echo(request.buffer().bytes(), own);
    return Tensor::view(own.data(), {own.size()});
  });
}

Latency measure_tensor_echo(ProcessGroupAgent& agent, int server, std::size_t bytes, EchoRun run) {
  std::vector<std::byte> request(bytes);
  Tensor reply;
  while (run.start(request)) {
    // Freeing a reply is part of a call's cost, so the last one goes while the clock runs.
    reply = {};
    reply = agent.call<Tensor>(server, "echo", Tensor::view(request.data(), {bytes}));
    run.stop(reply.buffer().bytes());
  }
  return run.latency();
}

}  // namespace tensorcall::bench
