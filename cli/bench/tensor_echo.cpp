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

void serve_small_echo(ProcessGroupAgent& agent, const Work& work, WorkAccount& account) {
  // Handlers run side by side, and a reply is written before its thread takes the next call.
  agent.serve("echo", [work, &account](const Tensor& request) {
    thread_local Stamp own;
    account.perform(work);
    answer_echo(request.buffer().bytes(), own);
    return Tensor::view(own.data(), {own.size()});
  });
}

void call_small_echo(const Caller& caller, int server, Meter& meter) {
  Stamp request;
  meter.ask(request);
  const auto reply = caller.call<Tensor>(server, "echo", Tensor::view(request.data(), {request.size()}));
  meter.check(reply.buffer().bytes());
}

}  // namespace tensorcall::bench
