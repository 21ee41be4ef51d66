// How the cost grows with the tensors in a message, and with the ranks in a join. A size here is a count.
#include <sys/resource.h>

#include <future>
#include <latch>
#include <list>
#include <stdexcept>

#include "bench/agent/scenarios.h"
#include "bench/harness/loopback.h"

namespace tensorcall::bench {
namespace {

// Small, so that the time is that of handling them and not of their bytes.
Value named_tensors(std::size_t count) {
  std::vector<Value::Entry> entries;
  for (std::size_t i = 0; i < count; ++i)
    entries.emplace_back("layer" + std::to_string(i), Tensor::from(std::vector<std::size_t>(16, i), {16}));
  return Value::dict(std::move(entries));
}

// The ranks are threads, so that starting them is not timed.
Counters measure_join(const Trial& trial) {
  rlimit descriptors{};
  ::getrlimit(RLIMIT_NOFILE, &descriptors);
  descriptors.rlim_cur = descriptors.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &descriptors);

  const int ranks = static_cast<int>(trial.bytes);
  Sampler sampler(trial.duration);
  while (!sampler.done()) {
    const cli::Descriptor reservation = tcp_socket();
    const int port = reserve_port(reservation);
    std::list<ProcessGroupAgent> agents;
    std::latch start(1);
    std::vector<std::future<void>> joins;
    for (int rank = 0; rank < ranks; ++rank) {
      auto& agent = agents.emplace_back(Options{.rank = rank,
                                                .world_size = ranks,
                                                .master_addr = "127.0.0.1",
                                                .rendezvous_port = port,
                                                .log_level = LogLevel::error});
      joins.push_back(std::async(std::launch::async, [&] {
        start.wait();
        agent.join();
      }));
    }
    sampler.start();
    start.count_down();
    for (auto& join : joins) join.get();
    sampler.stop();
    joins.clear();
    for (auto& agent : agents) joins.push_back(std::async(std::launch::async, [&] { agent.shutdown(); }));
  }
  return counters_of(sampler.latency());
}

}  // namespace

std::vector<AgentScenario> scaling_scenarios() {
  const auto with = [](Mode mode) {
    return value_echo("scaling", mode, named_tensors, {100, 1'000, 10'000});
  };
  return {with(Mode::tensor_zip), with(Mode::pickle)};
}

Scenario join_scenario() { return {"scaling/tcp/join", nullptr, measure_join, {12, 120}}; }

}  // namespace tensorcall::bench
