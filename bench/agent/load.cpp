// Many small calls at once, made with futures.

#include "bench/agent/scenarios.h"

namespace tensorcall::bench {

void serve_load(ProcessGroupAgent& agent) {
  // Handlers run side by side, and a reply is written before its thread takes the next call.
  agent.serve("echo", [](const Tensor& request) {
    thread_local Stamp own;
    answer_echo(request.buffer().bytes(), own);
    return Tensor::view(own.data(), {own.size()});
  });
}

void drive_load(ProcessGroupAgent& agent, int in_flight, Meter& meter) {
  struct Slot {
    Stamp request;
    Future<Tensor> reply;
  };
  for (std::vector<Slot> slots(in_flight);;) {
    for (auto& [request, reply] : slots) {
      if (reply.valid()) meter.check(reply.get().buffer().bytes());
      meter.ask(request);
      reply = agent.call_async<Tensor>(kServer, "echo", Tensor::view(request.data(), {request.size()}));
    }
  }
}

}  // namespace tensorcall::bench
