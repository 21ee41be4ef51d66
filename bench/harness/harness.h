// What the benchmark programs share: their flags, a fresh server process for each measurement, and reporting
// through Google Benchmark.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "cli/bench/echo.h"

namespace tensorcall::bench {

// One measurement, as its client sees it.
struct Trial {
  std::size_t bytes = 0;
  Seconds duration{};
  // What the server announced.
  std::string address;
  pid_t server = 0;
  // What to do before each call, if anything.
  std::function<void()> pause;
  // The folder in which to keep profiles, if any.
  std::string profiles;
};

using Counters = std::map<std::string, double>;

Counters counters_of(const Latency& latency);

struct Scenario {
  // SECTION/TRANSPORT/CONTENDER. A benchmark's name is this, a slash and a size.
  std::string name;
  // Runs in the server process, and calls `announce` once. It may never return. Empty if none is needed.
  std::function<void(std::size_t bytes)> serve;
  std::function<Counters(const Trial&)> measure;
  // The sizes to run with. Empty means those of --bytes.
  std::vector<std::size_t> sizes;
  // Runs in a child process that `measure` starts with `--assist NAME --with ARGUMENTS...`.
  std::function<void(const std::vector<std::string>& with)> assist;
};

// Tells the client where its server listens.
void announce(const std::string& address);

// The whole of a benchmark program's `main`, as client and as server.
int run_program(int argc, char** argv, const std::vector<Scenario>& scenarios);

}  // namespace tensorcall::bench
