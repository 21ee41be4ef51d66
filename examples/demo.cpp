// Rank 0 sends the other ranks three kinds of message over each transport, and reports how they travelled.
//
//   tensorcall run -n 3 demo
#include <algorithm>
#include <array>
#include <chrono>
#include <cinttypes>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>

#include <tensorcall/tensorcall.h>

#include "mobilenet.h"

namespace tc = tensorcall;

namespace {

using Metrics = std::map<std::string, double>;
using Progress = std::tuple<std::int64_t, std::string, Metrics>;

constexpr int kRepeats = 9;

void verify(bool holds, const std::string& what) {
  if (!holds) throw std::runtime_error(what + " did not arrive as it was sent");
}

std::string mode_used(const tc::PeerStats::Direction& before, const tc::PeerStats::Direction& after) {
  const auto mode =
      std::max({tc::Mode::payload_only, tc::Mode::tensor_zip, tc::Mode::pickle}, [&](auto a, auto b) {
        return after.messages(a) - before.messages(a) < after.messages(b) - before.messages(b);
      });
  return std::string(to_string(mode));
}

// Prints one row of the table. The agent's own counters say what each call sent, and how.
template <class Call>
void measure(const tc::ProcessGroupAgent& agent, int peer, const char* message, Call call) {
  call();  // The first call to a peer also connects to it.
  const tc::PeerStats before = agent.stats(peer);
  std::array<std::chrono::duration<double, std::micro>, kRepeats> times{};
  for (auto& time : times) {
    const auto start = std::chrono::steady_clock::now();
    call();
    time = std::chrono::steady_clock::now() - start;
  }
  const tc::PeerStats after = agent.stats(peer);
  std::sort(times.begin(), times.end());
  std::printf("%-16s %4d  %-13s %-9s %11" PRIu64 " %10.1f us\n", message, peer,
              mode_used(before.sent, after.sent).c_str(), after.transport.c_str(),
              (after.sent.wire_bytes - before.sent.wire_bytes) / kRepeats, times[kRepeats / 2].count());
}

void send_messages(const tc::ProcessGroupAgent& agent, int peer, const tc::Value& weights) {
  measure(agent, peer, "ack", [&] { verify(agent.call(peer, "ack").is_none(), "the ack"); });

  const Metrics metrics{{"loss", 0.25}, {"accuracy", 0.72}};
  measure(agent, peer, "structured call", [&] {
    const auto echoed = agent.call<Progress>(peer, "report", 1200, "validation", metrics);
    verify(echoed == Progress(1200, "validation", metrics), "the structured call");
  });

  measure(agent, peer, "state dict", [&] { agent.call(peer, "load_state_dict", weights); });
  verify(agent.call<bool>(peer, "has_expected_weights"), "the state dict");
}

void run_group(const tc::Options& options, const tc::Value& weights) {
  std::mutex mutex;  // Handlers run on the agent's threads.
  tc::Value loaded;

  tc::ProcessGroupAgent agent(options);
  agent.serve("ack", [] {});
  agent.serve("report", [](std::int64_t step, std::string phase, Metrics metrics) {
    return Progress(step, std::move(phase), std::move(metrics));
  });
  agent.serve("load_state_dict", [&](tc::Value state_dict) {
    const std::lock_guard lock(mutex);
    loaded = std::move(state_dict);
  });
  agent.serve("has_expected_weights", [&] {
    const std::lock_guard lock(mutex);
    return loaded == weights;
  });

  agent.join();
  if (agent.rank() == 0) {
    for (int peer = 1; peer < agent.world_size(); ++peer) send_messages(agent, peer, weights);
  }
  agent.shutdown();
}

}  // namespace

int main() try {
  const tc::Options environment = tc::Options::from_env();
  if (environment.world_size < 2) throw std::runtime_error("start this with: tensorcall run -n 3 demo");
  const bool reports = environment.rank == 0;
  const tc::Value weights = tc::examples::mobilenet_state_dict();

  if (reports) {
    std::printf("%-16s %4s  %-13s %-9s %11s %13s\n", "message", "to", "mode", "transport", "wire bytes",
                "round trip");
  }
  for (const std::string& transport : environment.transports) {
    if (transport == "cuda_ipc") continue;  // These tensors are on the CPU.
    tc::Options options = environment;
    options.transports = {transport};
    run_group(options, weights);
  }
  if (reports) {
    std::printf("\nAll verified. The state dict has %zu tensors. Times are the median of %d calls.\n",
                weights.entries().size(), kRepeats);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "demo: %s\n", error.what());
  return 1;
}
