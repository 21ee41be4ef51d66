// The first large echo of two fresh processes, whose pools are empty, and the ones that follow it.
#include <algorithm>

#include "bench/agent/scenarios.h"

namespace tensorcall::bench {
namespace {

// By now the pools are warm.
constexpr std::size_t kEarlyCalls = 8;

void serve_first(ProcessGroupAgent& agent, std::size_t bytes) {
  agent.serve("connect", [] {});
  agent.serve("echo", [own = std::vector<std::byte>(bytes)](const Tensor& request) mutable {
    answer_echo(request.buffer().bytes(), own);
    return Tensor::view(own.data(), {own.size()});
  });
}

Counters measure_first(ProcessGroupAgent& agent, const Trial& trial) {
  std::vector<std::byte> request(trial.bytes);
  const auto echo = [&] {
    return agent.call<Tensor>(kServer, "echo", Tensor::view(request.data(), {request.size()}));
  };
  agent.call(kServer, "connect");
  std::vector<double> early_us;
  while (early_us.size() < kEarlyCalls) {
    const auto start = std::chrono::steady_clock::now();
    check_pattern(echo().buffer().bytes().first(8), ~std::uint64_t{0});
    early_us.push_back(1e6 * Seconds(std::chrono::steady_clock::now() - start).count());
  }
  for (EchoRun run(trial.duration);; run.stop(echo().buffer().bytes())) {
    if (run.start(request)) continue;
    return {{"first_us", early_us[0]},
            {"slowest_us", std::ranges::max(early_us)},
            {"p50_us", run.latency().p50_us}};
  }
}

}  // namespace

std::vector<AgentScenario> first_scenarios() {
  return {{"first", "tensorcall", serve_first, measure_first, {64 << 20}}};
}

}  // namespace tensorcall::bench
