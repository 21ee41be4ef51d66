// The time of a small call while large tensors keep going one way between the same two agents.
#include <chrono>
#include <future>
#include <stdexcept>
#include <thread>
#include <vector>

#include "bench/agent/scenarios.h"

namespace tensorcall::bench {
namespace {

using namespace std::chrono_literals;
using Transfer = std::function<void()>;

constexpr std::size_t kLarge = std::size_t{64} << 20;
constexpr std::uint64_t kLargeSeed = 1;
// Calls that followed each other at once would mostly fall into the gaps between transfers, and a slow one
// would hide among them.
constexpr auto kPause = 200us;
// A percentile needs many more calls than a median.
constexpr int kLongerThanOthers = 10;

Tensor large_tensor(std::size_t bytes) {
  Tensor tensor = Tensor::empty({bytes}, DType::uint8);
  fill_pattern(tensor.buffer().bytes(), kLargeSeed);
  return tensor;
}

void serve_both_sizes(ProcessGroupAgent& agent, std::size_t bytes) {
  agent.serve("next", [](std::int64_t number) { return number + 1; });
  agent.serve("push", [](const Tensor& tensor, bool audit) {
    if (audit) check_pattern(tensor.buffer().bytes(), kLargeSeed);
  });
  agent.serve("pull",
              [own = large_tensor(bytes)] { return Tensor::view(own.data(), own.dtype(), own.shape()); });
}

Latency time_each(Seconds duration, const Transfer& work, std::chrono::microseconds pause = {}) {
  Sampler sampler(duration);
  for (; !sampler.done(); std::this_thread::sleep_for(pause)) {
    sampler.start();
    work();
    sampler.stop();
  }
  return sampler.latency();
}

// The transfer is timed alone, since small calls that slowed it would make their own target easier.
Counters measure_beside(ProcessGroupAgent& agent, const Trial& trial, const Transfer& transfer) {
  const Latency alone = time_each(trial.duration, transfer);
  std::packaged_task<void(std::stop_token)> keep_transferring([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) transfer();
  });
  std::future<void> transferred = keep_transferring.get_future();
  std::jthread transfers(std::move(keep_transferring));
  const auto small_call = [&] {
    if (agent.call<std::int64_t>(kServer, "next", 1) != 2)
      throw std::runtime_error("a small call went wrong");
  };
  Counters counters = counters_of(time_each(kLongerThanOthers * trial.duration, small_call, kPause));
  transfers.request_stop();
  transferred.get();
  counters["transfer_us"] = alone.p50_us;
  return counters;
}

Counters measure_push(ProcessGroupAgent& agent, const Trial& trial) {
  const Tensor tensor = large_tensor(trial.bytes);
  Counters counters = measure_beside(agent, trial, [&] { agent.call(kServer, "push", tensor, false); });
  agent.call(kServer, "push", tensor, true);
  return counters;
}

Counters measure_pull(ProcessGroupAgent& agent, const Trial& trial) {
  Counters counters = measure_beside(agent, trial, [&] { agent.call<Tensor>(kServer, "pull"); });
  check_pattern(agent.call<Tensor>(kServer, "pull").buffer().bytes(), kLargeSeed);
  return counters;
}

}  // namespace

std::vector<AgentScenario> overtaking_scenarios() {
  return {{"overtaking", "tensorcall_request", serve_both_sizes, measure_push, {kLarge}},
          {"overtaking", "tensorcall_reply", serve_both_sizes, measure_pull, {kLarge}}};
}

}  // namespace tensorcall::bench
