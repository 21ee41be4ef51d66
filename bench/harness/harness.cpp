#include "bench/harness/harness.h"

#include <algorithm>
#include <cstdio>
#include <exception>
#include <stdexcept>

#include <CLI/CLI.hpp>
#include <benchmark/benchmark.h>
#include <fmt/core.h>

#include "bench/harness/child_process.h"

namespace tensorcall::bench {
namespace {

struct Flags {
  std::vector<std::size_t> sizes = {8, 4 << 10, 1 << 20};
  double seconds = 0.1;
  std::string profiles;
  std::string serve;
  std::string assist;
  std::vector<std::string> with;
};

Counters run_trial(const Scenario& scenario, Trial trial) {
  if (!scenario.serve) return scenario.measure(trial);
  const ChildProcess server({"--serve", scenario.name, "--bytes", std::to_string(trial.bytes)});
  trial.address = server.address();
  trial.server = server.pid();
  return scenario.measure(trial);
}

// Google Benchmark gives means, and percentiles need each call timed. So a whole trial is one iteration,
// whose time is the median call's.
void add_benchmark(const Scenario& scenario, const Trial& trial, bool& failed) {
  const auto body = [&scenario, trial, &failed](benchmark::State& state) {
    while (state.KeepRunning()) {
      try {
        const Counters counters = run_trial(scenario, trial);
        state.counters.insert(counters.begin(), counters.end());
        if (counters.contains("p50_us")) state.SetIterationTime(counters.at("p50_us") / 1e6);
      } catch (const std::exception& error) {
        failed = true;
        state.SkipWithError(error.what());
      }
    }
  };
  benchmark::RegisterBenchmark(fmt::format("{}/{}", scenario.name, trial.bytes).c_str(), body)
      ->Iterations(1)
      ->UseManualTime()
      ->Unit(benchmark::kMicrosecond);
}

int run_client(const Flags& flags, const std::vector<Scenario>& scenarios) {
  bool failed = false;
  for (const Scenario& scenario : scenarios) {
    for (const std::size_t bytes : scenario.sizes.empty() ? flags.sizes : scenario.sizes) {
      add_benchmark(scenario,
                    {.bytes = bytes, .duration = Seconds(flags.seconds), .profiles = flags.profiles}, failed);
    }
  }
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
  return failed ? 1 : 0;
}

int run_child(const Flags& flags, const std::vector<Scenario>& scenarios) {
  const std::string& name = flags.serve.empty() ? flags.assist : flags.serve;
  try {
    const auto scenario = std::find_if(scenarios.begin(), scenarios.end(),
                                       [&](const Scenario& each) { return each.name == name; });
    if (scenario == scenarios.end()) throw std::invalid_argument("no such scenario");
    flags.serve.empty() ? scenario->assist(flags.with) : scenario->serve(flags.sizes.front());
    return 0;
  } catch (const std::exception& error) {
    fmt::print(stderr, "a process of {} failed: {}\n", name, error.what());
    return 1;
  }
}

}  // namespace

Counters counters_of(const Latency& latency) {
  return {
      {"p50_us", latency.p50_us}, {"p99_us", latency.p99_us}, {"calls", static_cast<double>(latency.calls)}};
}

int run_program(int argc, char** argv, const std::vector<Scenario>& scenarios) {
  Flags flags;
  CLI::App app("Google Benchmark's own flags work too, such as --benchmark_filter and --benchmark_format.");
  app.add_option("--bytes", flags.sizes, "Sizes to measure, such as 8,4K,1M")
      ->delimiter(',')
      ->transform(CLI::AsSizeValue(false))
      ->check(CLI::PositiveNumber);
  app.add_option("--seconds", flags.seconds, "Time to sample each size for")->check(CLI::PositiveNumber);
  app.add_option("--profiles", flags.profiles,
                 "A folder for callgrind's profiles of the instructions section")
      ->check(CLI::ExistingDirectory);
  app.add_option("--serve", flags.serve)->group("");
  app.add_option("--assist", flags.assist)->group("");
  app.add_option("--with", flags.with)->group("");

  // Ours go first, since Google Benchmark would answer --help without them.
  app.allow_extras();
  CLI11_PARSE(app, argc, argv);
  if (!flags.serve.empty() || !flags.assist.empty()) return run_child(flags, scenarios);

  std::vector<std::string> extras = app.remaining();
  std::vector<char*> rest = {argv[0]};
  for (std::string& extra : extras) rest.push_back(extra.data());
  int count = static_cast<int>(rest.size());
  rest.push_back(nullptr);
  benchmark::Initialize(&count, rest.data());
  if (benchmark::ReportUnrecognizedArguments(count, rest.data())) return 2;
  return run_client(flags, scenarios);
}

}  // namespace tensorcall::bench
