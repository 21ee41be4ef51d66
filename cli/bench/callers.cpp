#include "cli/bench/callers.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <filesystem>
#include <thread>

#include <fmt/core.h>

#include <tensorcall/tensorcall.h>

#include "cli/bench/group.h"
#include "cli/bench/tensor_echo.h"
#include "cli/run/launch.h"

namespace tensorcall::cli {
namespace {

using bench::Seconds;

constexpr int kServerRank = 0;
constexpr int kDefaultCallers = 16;

std::vector<int> doublings_up_to(int most) {
  std::vector<int> counts;
  for (int count = 1; count < most; count *= 2) counts.push_back(count);
  counts.push_back(most);
  return counts;
}

int launch_ranks(const CallersPlan& plan) {
  const auto in_ns = [](Seconds time) { return std::chrono::round<std::chrono::nanoseconds>(time).count(); };
  Job job{.ranks = 1 + (plan.callers.empty() ? kDefaultCallers : std::ranges::max(plan.callers)),
          .command = {std::filesystem::read_symlink("/proc/self/exe"), "bench", "callers",
                      fmt::format("--seconds={}", plan.seconds)}};
  for (const int count : plan.callers) job.command.push_back(fmt::format("--callers={}", count));
  for (const auto& [name, time] : {std::pair{"sleep", plan.work.sleep}, {"compute", plan.work.compute}}) {
    if (time > Seconds::zero()) job.command.push_back(fmt::format("--{}={}ns", name, in_ns(time)));
  }
  if (!plan.transport.empty()) job.command.push_back("--transport=" + plan.transport);
  if (plan.json) job.command.emplace_back("--json");
  return launch(job);
}

// A caller's count of replies, and the time on its own clock.
struct Progress {
  double answered;
  double seconds;
};

struct CurvePoint {
  int callers = 0;
  double calls_per_s = 0;
  // The calls of the least served caller, as a share of the mean.
  double least_percent = 0;
  bench::Occupancy occupancy;
};

void print_curve_heading() {
  fmt::print("{:<9} {:>8} {:>12} {:>13} {:>17} {:>14}\n", "transport", "callers", "calls/s", "least served",
             "handlers at once", "handler cores");
}

void print_point(const CallersPlan& plan, const std::string& transport, const CurvePoint& point) {
  if (plan.json) {
    fmt::print(
        "{{\"transport\": \"{}\", \"callers\": {}, \"calls_per_s\": {:.1f}, \"least_percent\": {:.1f}, "
        "\"handlers_at_once\": {:.4f}, \"handler_cores\": {:.4f}}}\n",
        transport, point.callers, point.calls_per_s, point.least_percent, point.occupancy.handlers_at_once,
        point.occupancy.handler_cores);
  } else {
    fmt::print("{:<9} {:>8} {:>12.0f} {:>12.0f}% {:>17.2f} {:>14.2f}\n", transport, point.callers,
               point.calls_per_s, point.least_percent, point.occupancy.handlers_at_once,
               point.occupancy.handler_cores);
  }
  std::fflush(stdout);
}

// One rank's part in the measurements over one transport.
class CurveRank {
 public:
  CurveRank(const Options& options, const CallersPlan& plan) : plan_(plan), agent_(options) {
    bench::serve_small_echo(agent_, plan.work, account_);
    agent_.serve("stop", [this] { is_stopped_ = true; });
    agent_.serve("progress", [this] {
      const Seconds now = std::chrono::steady_clock::now().time_since_epoch();
      return std::vector{static_cast<double>(answered_.load()), now.count()};
    });
  }

  // Returns false on the server if some caller cannot use the transport.
  bool run(const std::string& transport) {
    agent_.join();
    // A rank that is not calling waits for as long as the others are measured.
    const Caller patient = agent_.with_options({.timeout = kNoTimeout});
    const bool is_server = agent_.rank() == kServerRank;
    const bool is_usable = patient.broadcast(is_server && all_use(transport), kServerRank);
    for (const int callers : is_usable ? plan_.callers : std::vector<int>()) {
      is_stopped_ = false;
      patient.barrier();
      if (is_server) {
        print_point(plan_, transport, measure(callers));
      } else if (agent_.rank() <= callers) {
        while (!is_stopped_) bench::call_small_echo(patient, kServerRank, meter_);
      }
      patient.barrier();
    }
    agent_.shutdown();
    return is_usable || !is_server;
  }

 private:
  bool all_use(const std::string& transport) {
    for (int rank = 1; rank <= std::ranges::max(plan_.callers); ++rank) {
      progress_of(rank);
      if (!uses_transport(agent_, rank, transport)) return false;
    }
    return true;
  }

  Progress progress_of(int rank) {
    const auto pair = agent_.call<std::vector<double>>(rank, "progress");
    return {.answered = pair.at(0), .seconds = pair.at(1)};
  }

  std::vector<Progress> progress(int callers) {
    std::vector<Progress> all;
    for (int rank = 1; rank <= callers; ++rank) all.push_back(progress_of(rank));
    return all;
  }

  // Waits for `time`, and again until every caller has had two replies, and so a whole call, since `before`.
  std::vector<Progress> progress_after(Seconds time, const std::vector<Progress>& before) {
    const auto has_called = [](Progress then, Progress now) { return now.answered >= then.answered + 2; };
    while (true) {
      std::this_thread::sleep_for(time);
      std::vector<Progress> after = progress(static_cast<int>(before.size()));
      if (std::ranges::equal(before, after, has_called)) return after;
    }
  }

  CurvePoint measure(int callers) {
    const Seconds time(plan_.seconds);
    progress_after(time / 3, progress(callers));
    const bench::WorkAccount::Reading reading = account_.read();
    const std::vector<Progress> warm = progress(callers);
    const std::vector<Progress> end = progress_after(time, warm);
    CurvePoint point{.callers = callers, .occupancy = account_.since(reading)};
    for (int rank = 1; rank <= callers; ++rank) agent_.call<void>(rank, "stop");

    std::vector<double> rates;
    for (int i = 0; i < callers; ++i) {
      rates.push_back((end[i].answered - warm[i].answered) / (end[i].seconds - warm[i].seconds));
      point.calls_per_s += rates.back();
    }
    point.least_percent = 100 * std::ranges::min(rates) * callers / point.calls_per_s;
    return point;
  }

  const CallersPlan& plan_;
  bench::WorkAccount account_;
  std::atomic<bool> is_stopped_ = false;
  std::atomic<std::uint64_t> answered_ = 0;
  bench::Meter meter_{answered_};
  // It is last, so that its handlers end before what they use does.
  ProcessGroupAgent agent_;
};

}  // namespace

int run_callers_bench(const CallersPlan& plan) {
  const Options options = Options::from_env();
  if (is_alone(options)) return launch_ranks(plan);

  CallersPlan settled = plan;
  const int present = options.world_size - 1;
  if (settled.callers.empty()) settled.callers = doublings_up_to(present);
  if (const int most = std::ranges::max(settled.callers); most > present) {
    throw UsageError(fmt::format("{} callers and their server take {} ranks, but this job has {}", most,
                                 most + 1, options.world_size));
  }

  if (options.rank == kServerRank && !plan.json) print_curve_heading();
  bool any = false;
  for (const std::string& transport : transports_to_measure(options, plan.transport))
    any |= CurveRank(options_for(options, transport), settled).run(transport);
  return any ? 0 : 1;
}

}  // namespace tensorcall::cli
