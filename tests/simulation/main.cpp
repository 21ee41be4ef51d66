// Runs seeds of the simulation, each in a process of its own. docs/simulation.md describes the options.
#include <sched.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <cstring>
#include <optional>
#include <stdexcept>
#include <string_view>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "tests/simulation/run.h"
#include "tests/simulation/scale.h"

namespace tensorcall::simulation {
namespace {

// A thread that spins without a system call, or blocks in one that is not replaced, never gives way.
constexpr unsigned kRealSecondsPerSeed = 20;
constexpr unsigned kRealSecondsPerLargeGroup = 900;

struct Arguments {
  std::uint64_t first = 1;
  std::uint64_t seeds = 1;
  bool prints_hashes = false;
  RunOptions run;
  // With a number of ranks, each seed is a large group in place of a random program.
  ScaleOptions scale;
};

std::uint64_t parse_number(std::string_view text) {
  std::uint64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size())
    throw std::invalid_argument(fmt::format("'{}' is not a number", text));
  return number;
}

int parse_size(std::string_view text, std::uint64_t least) {
  const std::uint64_t number = parse_number(text);
  if (number < least || number > kLargestGroup)
    throw std::invalid_argument(fmt::format("{} is not between {} and {}", number, least, kLargestGroup));
  return static_cast<int>(number);
}

std::size_t parse_choice(std::string_view text, std::span<const std::string_view> names) {
  const auto found = std::ranges::find(names, text);
  if (found == names.end())
    throw std::invalid_argument(fmt::format("'{}' is none of {}", text, fmt::join(names, ", ")));
  return found - names.begin();
}

Arguments parse(std::span<char*> words) {
  Arguments arguments;
  for (auto word = words.begin(); word != words.end(); ++word) {
    const std::string_view option = *word;
    const auto value = [&] {
      if (++word == words.end()) throw std::invalid_argument(fmt::format("{} needs a value", option));
      return std::string_view(*word);
    };
    if (option == "--seed" || option == "--first") {
      arguments.first = parse_number(value());
    } else if (option == "--seeds") {
      arguments.seeds = parse_number(value());
    } else if (option == "--without") {
      arguments.run.without.set(parse_choice(value(), kFeatureNames));
    } else if (option == "--sabotage") {
      arguments.run.sabotage = static_cast<Sabotage>(parse_choice(value(), kSabotageNames));
    } else if (option == "--ranks") {
      arguments.scale.ranks = parse_size(value(), kSmallestLargeGroup);
    } else if (option == "--agents") {
      arguments.scale.agents = parse_size(value(), 3);
    } else if (option == "--elastic") {
      arguments.scale.elastic = true;
    } else if (option == "--join-every") {
      arguments.scale.join_interval = std::chrono::milliseconds(parse_size(value(), 0));
    } else if (option == "--relays") {
      arguments.scale.relays = static_cast<Relays>(parse_choice(value(), kRelaysNames));
    } else if (option == "--verbose") {
      arguments.run.verbose = true;
    } else if (option == "--hashes") {
      arguments.prints_hashes = true;
    } else {
      throw std::invalid_argument(fmt::format("there is no option '{}'", option));
    }
  }
  return arguments;
}

// Only one thread runs at a time, and a switch is much quicker within a core.
void stay_on_this_core() {
  cpu_set_t cores;
  CPU_ZERO(&cores);
  CPU_SET(::sched_getcpu(), &cores);
  ::sched_setaffinity(0, sizeof cores, &cores);
}

// `summary` is shared with the child.
bool passes(std::uint64_t seed, const Arguments& arguments, RunSummary& summary) {
  std::fflush(stdout);
  const pid_t child = ::fork();
  if (child < 0) throw std::runtime_error(fmt::format("cannot fork: {}", std::strerror(errno)));
  if (child == 0) {
    const bool is_large = arguments.scale.ranks != 0;
    ::alarm(is_large ? kRealSecondsPerLargeGroup : kRealSecondsPerSeed);
    stay_on_this_core();
    summary =
        is_large ? run_at_scale(seed, arguments.scale, arguments.run.verbose) : run(seed, arguments.run);
    std::fflush(stdout);
    ::_exit(0);
  }
  int status = 0;
  ::waitpid(child, &status, 0);
  if (WIFSIGNALED(status)) fmt::print("crash: {}\n", ::strsignal(WTERMSIG(status)));
  return status == 0;
}

int run_seeds(const Arguments& arguments) {
  void* const shared =
      ::mmap(nullptr, sizeof(RunSummary), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) throw std::bad_alloc();
  RunSummary& summary = *new (shared) RunSummary;
  std::uint64_t failures = 0;
  std::uint64_t calls = 0;
  Duration length{};
  for (std::uint64_t seed = arguments.first; seed != arguments.first + arguments.seeds; ++seed) {
    if (!passes(seed, arguments, summary)) {
      fmt::print("seed {} FAILED\n", seed);
      ++failures;
      continue;
    }
    if (arguments.prints_hashes)
      fmt::print("seed {} has the schedule {:016x}\n", seed, summary.schedule_hash);
    calls += summary.calls;
    length += summary.length;
  }
  fmt::print("{} of {} seeds passed, with {} calls in {} simulated seconds\n", arguments.seeds - failures,
             arguments.seeds, calls, length / 1s);
  return failures == 0 ? 0 : 1;
}

}  // namespace
}  // namespace tensorcall::simulation

int main(int count, char** words) try {
  return tensorcall::simulation::run_seeds(tensorcall::simulation::parse({words + 1, words + count}));
} catch (const std::exception& error) {
  fmt::print(stderr,
             "simulation: {}\nusage: simulation [--seeds N] [--first K | --seed K] [--without FEATURE]... "
             "[--sabotage HOW] [--hashes] [--verbose] [--ranks N [--agents N] [--elastic] [--join-every MS] "
             "[--relays HOW]]\n",
             error.what());
  return 2;
}
