// The memory that moving one tensor takes, beyond the sender's tensor and the receiver's.
//
// It goes one way at a time: in an echo, the server's copy is freed before the reply arrives, which would
// hide a staging buffer of the same size.
#include <algorithm>
#include <chrono>
#include <fstream>
#include <future>
#include <stdexcept>
#include <string_view>
#include <thread>

#include <fmt/core.h>

#include "bench/agent/scenarios.h"

namespace tensorcall::bench {
namespace {

using namespace std::chrono_literals;

constexpr std::uint64_t kSeed = 1;
constexpr int kLaterTransfers = 5;

// Reads a line such as "RssAnon:  1024 kB".
double read_bytes(const std::string& path, std::string_view field) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(field)) return 1024 * std::stod(line.substr(field.size()));
  }
  throw std::runtime_error(fmt::format("{} has no {}", path, field));
}

// Both processes' private pages, and all the machine's shared memory. Unlike a sum of RSS, that counts a
// shared page once. Unlike PSS, it counts one that nobody has mapped, and is quick enough to catch a peak.
double footprint(pid_t server) {
  return read_bytes("/proc/self/status", "RssAnon:") +
         read_bytes(fmt::format("/proc/{}/status", server), "RssAnon:") +
         read_bytes("/proc/meminfo", "Shmem:");
}

// Gives the server time to free what the last call left it.
double settled_footprint(pid_t server) {
  std::this_thread::sleep_for(20ms);
  return footprint(server);
}

// The receiver reads all of the tensor before it lets go, which takes many samples' time.
double peak_growth(pid_t server, const std::function<void()>& transfer) {
  const double before = settled_footprint(server);
  double peak = before;
  for (auto done = std::async(std::launch::async, transfer);;) {
    const bool ready = done.wait_for(100us) == std::future_status::ready;
    peak = std::max(peak, footprint(server));
    if (ready) {
      done.get();
      return peak - before;
    }
  }
}

// A later transfer that lands in a pooled slab grows by nothing, so only the first can show a staging buffer
// that the pool keeps. What the pools do keep is reported beside them.
Counters measure_transfers(ProcessGroupAgent& agent, const Trial& trial,
                           const std::function<void()>& transfer) {
  const auto bytes = static_cast<double>(trial.bytes);
  const auto excess_percent = [&] {
    return std::max(0.0, 100 * (peak_growth(trial.server, transfer) - bytes) / bytes);
  };

  agent.call<void>(kServer, "connect");
  const double connected = settled_footprint(trial.server);
  const double first = excess_percent();
  double later = 0;
  for (int i = 0; i < kLaterTransfers; ++i) later = std::max(later, excess_percent());
  const double pooled = settled_footprint(trial.server) - connected;
  return {{"first_percent", first}, {"later_percent", later}, {"pooled_percent", 100 * pooled / bytes}};
}

std::vector<std::byte> patterned(std::size_t bytes) {
  std::vector<std::byte> memory(bytes);
  fill_pattern(memory, kSeed);
  return memory;
}

void check_received(const Tensor& tensor, std::size_t bytes) {
  if (tensor.nbytes() != bytes) throw std::runtime_error("the tensor arrived with another size");
  check_pattern(tensor.buffer().bytes(), kSeed);
}

void serve_request(ProcessGroupAgent& agent, std::size_t bytes) {
  agent.serve("connect", [] {});
  agent.serve("put", [bytes](const Tensor& tensor) { check_received(tensor, bytes); });
}

Counters measure_request(ProcessGroupAgent& agent, const Trial& trial) {
  const std::vector<std::byte> own = patterned(trial.bytes);
  return measure_transfers(agent, trial,
                           [&] { agent.call<void>(kServer, "put", Tensor::view(own.data(), {own.size()})); });
}

void serve_reply(ProcessGroupAgent& agent, std::size_t bytes) {
  agent.serve("connect", [] {});
  agent.serve("get", [own = patterned(bytes)] { return Tensor::view(own.data(), {own.size()}); });
}

Counters measure_reply(ProcessGroupAgent& agent, const Trial& trial) {
  return measure_transfers(agent, trial,
                           [&] { check_received(agent.call<Tensor>(kServer, "get"), trial.bytes); });
}

}  // namespace

std::vector<AgentScenario> memory_scenarios() {
  const std::vector<std::size_t> sizes = {64 << 20, 256 << 20};
  return {{"memory", "tensorcall_request", serve_request, measure_request, sizes},
          {"memory", "tensorcall_reply", serve_reply, measure_reply, sizes}};
}

}  // namespace tensorcall::bench
