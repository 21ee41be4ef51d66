#include "cli/bench/pair.h"

#include <cstdio>
#include <filesystem>

#include <fmt/core.h>

#include <tensorcall/tensorcall.h>

#include "cli/bench/group.h"
#include "cli/bench/size.h"
#include "cli/bench/tensor_echo.h"
#include "cli/run/launch.h"

namespace tensorcall::cli {
namespace {

constexpr int kClient = 0;
constexpr int kServer = 1;
constexpr bench::Seconds kTimePerSize{0.25};

int launch_pair(const BenchPlan& plan) {
  Job job{.ranks = 2, .command = {std::filesystem::read_symlink("/proc/self/exe"), "bench"}};
  if (!plan.transport.empty()) job.command.push_back("--transport=" + plan.transport);
  if (plan.json) job.command.emplace_back("--json");
  for (const std::size_t bytes : plan.sizes) job.command.push_back(fmt::format("--bytes={}", bytes));
  return launch(job);
}

void print_heading() {
  fmt::print("{:<9} {:>12} {:>12} {:>12} {:>9}\n", "transport", "bytes", "p50 (us)", "p99 (us)", "GB/s");
}

void print_row(const BenchPlan& plan, const std::string& transport, std::size_t bytes,
               const bench::Latency& latency) {
  if (plan.json) {
    fmt::print("{{\"transport\": \"{}\", \"bytes\": {}, \"p50_us\": {:.3f}, \"p99_us\": {:.3f}}}\n",
               transport, bytes, latency.p50_us, latency.p99_us);
  } else {
    // The bytes travel twice in a round trip.
    fmt::print("{:<9} {:>12} {:>12.2f} {:>12.2f} {:>9.2f}\n", transport, format_size(bytes), latency.p50_us,
               latency.p99_us, 2e-3 * static_cast<double>(bytes) / latency.p50_us);
  }
  std::fflush(stdout);
}

// Returns false, and says why, if the pair cannot use the transport.
bool measure(ProcessGroupAgent& agent, const std::string& transport, const BenchPlan& plan) {
  agent.call<void>(kServer, "connect");
  if (!uses_transport(agent, kServer, transport)) return false;
  for (const std::size_t bytes : plan.sizes) {
    const bench::Latency latency =
        bench::measure_tensor_echo(agent, kServer, bytes, bench::EchoRun(kTimePerSize));
    print_row(plan, agent.stats(kServer).transport, bytes, latency);
  }
  return true;
}

bool run_group(const Options& options, const std::string& transport, const BenchPlan& plan) {
  ProcessGroupAgent agent(options_for(options, transport));
  agent.serve("connect", [] {});
  bench::serve_tensor_echo(agent);
  agent.join();
  const bool served = agent.rank() != kClient || measure(agent, transport, plan);
  agent.shutdown();
  return served;
}

}  // namespace

int run_bench(const BenchPlan& plan) {
  const Options options = Options::from_env();
  if (is_alone(options)) return launch_pair(plan);

  if (options.rank == kClient && !plan.json) print_heading();
  bool any = false;
  for (const std::string& transport : transports_to_measure(options, plan.transport))
    any |= run_group(options, transport, plan);
  return any ? 0 : 1;
}

}  // namespace tensorcall::cli
