// Small calls without end. A client with one call in flight blocks in it, as its peers do.

#include "bench/agent/scenarios.h"
#include "cli/bench/tensor_echo.h"

namespace tensorcall::bench {

void drive_load(ProcessGroupAgent& agent, const Load& load, Meter& meter) {
  if (load.in_flight == 1) {
    while (true) call_small_echo(agent, kServer, meter);
  }
  struct Slot {
    Stamp request;
    Future<Tensor> reply;
  };
  for (std::vector<Slot> slots(load.in_flight);;) {
    for (auto& [request, reply] : slots) {
      if (reply.valid()) meter.check(reply.get().buffer().bytes());
      meter.ask(request);
      reply = agent.call_async<Tensor>(kServer, "echo", Tensor::view(request.data(), {request.size()}));
    }
  }
}

}  // namespace tensorcall::bench
