#include "cli/doctor/transport_probe.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <numeric>

#include <fmt/core.h>

#include <tensorcall/detail/escaping.h>
#include <tensorcall/tensorcall.h>

namespace tensorcall::cli {
namespace {

constexpr std::string_view kWorks = "works: ";
constexpr std::string_view kLane = "lane: ";

// The user's settings count where they bear on a transport.
Options options_for(const Probe& probe) {
  Options options = Options::from_env();
  options.rendezvous_file.clear();
  options.rendezvous_port = options.observer_port = options.metrics_port = 0;
  options.trace.clear();
  options.elastic = options.dial_only = false;
  options.log_level = LogLevel::warning;
  options.log = [](LogLevel /*level*/, std::string_view line) { fmt::print(stderr, "{}\n", line); };
  options.join_timeout = std::chrono::seconds(15);
  options.call_timeout = std::chrono::seconds(30);
  // With TCP to fall back on, a refusal can be told from a lost peer.
  options.transports = {probe.transport};
  if (probe.transport == "cuda_ipc") options.transports.emplace_back("shm");
  if (probe.transport != "tcp") options.transports.emplace_back("tcp");
  return options;
}

Tensor sample_for(const Probe& probe, ProcessGroupAgent& agent, std::int64_t count) {
  if (probe.transport == "cuda_ipc") return agent.allocate({count}, DType::int32, Device::cuda(probe.gpu));
  Tensor sample = Tensor::empty({count}, DType::int32);
  std::iota(sample.data<std::int32_t>(), sample.data<std::int32_t>() + count, 0);
  return sample;
}

// Returns the median round trip of a small tensor.
double make_calls(const Probe& probe, ProcessGroupAgent& agent) {
  const Tensor large = sample_for(probe, agent, 1 << 18);
  const auto echo = agent.call<Tensor>(1, "echo", large);
  if (large.device().is_cpu() && Value(echo) != Value(large)) throw Error("a tensor has come back changed");
  PeerStats stats = agent.stats(1);
  if (large.device().is_cpu() ? stats.transport != probe.transport
                              : stats.sent.cuda_tensors(CudaPath::ipc) == 0)
    throw Error(stats.refusals.contains(probe.transport) ? stats.refusals[probe.transport]
                                                         : "it was not used");
  if (probe.transport == "ucx") {
    for (const std::string& lane : stats.lanes) fmt::print(stderr, "{}{}\n", kLane, lane);
  }
  const Tensor small = sample_for(probe, agent, 2);
  for (int i = 0; i != 99; ++i) agent.call<Tensor>(1, "echo", small);
  return std::chrono::duration<double>(agent.stats(1).made.latency.p50).count();
}

}  // namespace

// The command has no text of the user's. The first thing that either says is the result, or the first cause.
ProbeResult run_probe(const Probe& probe) {
  const std::string command =
      fmt::format("/proc/{0}/exe run --unlisted -n 2 /proc/{0}/exe probe {1} {2} 2>&1 </dev/null", ::getpid(),
                  probe.transport, probe.gpu);
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> output(::popen(command.c_str(), "re"), &::pclose);
  if (!output) return {fmt::format("no process can be started: {}", std::strerror(errno))};
  ProbeResult result;
  for (std::array<char, 1024> buffer{}; std::fgets(buffer.data(), buffer.size(), output.get()) != nullptr;) {
    const std::string line(buffer.data(), std::strcspn(buffer.data(), "\n"));
    if (line.starts_with(kWorks)) {
      result.round_trip_seconds = std::stod(line.substr(kWorks.size()));
    } else if (line.starts_with(kLane)) {
      result.lanes.push_back(line.substr(kLane.size()));
    } else if (result.failure.empty()) {
      result.failure = line;
    }
  }
  if (result.failure.empty() && result.round_trip_seconds == 0)
    result.failure = "its processes have ended without a word";
  return result;
}

void act_in_probe(const Probe& probe) try {
  ::alarm(60);
  // Any line counts as a failure, and UCX warns of much that is none.
  ::setenv("UCX_LOG_LEVEL", "fatal", 1);
  ProcessGroupAgent agent(options_for(probe));
  agent.serve("echo", [](Tensor tensor) { return tensor; });
  agent.join();
  try {
    if (agent.rank() == 0) fmt::print(stderr, "{}{}\n", kWorks, make_calls(probe, agent));
  } catch (const Error& error) {
    fmt::print(stderr, "{}\n", detail::escaped(error.what()));
  }
  agent.shutdown();
} catch (const Error& error) {
  fmt::print(stderr, "{}\n", detail::escaped(error.what()));
  throw;
}

}  // namespace tensorcall::cli
