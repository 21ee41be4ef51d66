#include "agents/monitoring/thread_usage.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include "core/os/usage.h"

namespace tensorcall::agents {
namespace {

// Empty if they cannot be listed, as when no descriptor is free.
std::vector<int> thread_ids() try {
  std::vector<int> ids;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/task"))
    ids.push_back(std::stoi(entry.path().filename()));
  return ids;
} catch (const std::filesystem::filesystem_error&) {
  return {};
}

// Linux's encoding of the clock that pthread_getcpuclockid gives. That function needs a pthread_t, which
// cannot be had for other libraries' threads.
clockid_t cpu_clock_of(int thread) noexcept {
  constexpr unsigned kSchedulerTimeOfThread = 6;
  return static_cast<clockid_t>(~static_cast<unsigned>(thread) << 3 | kSchedulerTimeOfThread);
}

// A thread whose turns on a processor are shorter than this only wakes up to poll, and has no work to be held
// up.
constexpr double kShortestWorkingTurn = 100e-6;

}  // namespace

ThreadUsage::Sample ThreadUsage::since_last() {
  const std::vector<int> ids = thread_ids();
  if (ids.empty()) return {};
  Sample sample;
  const double process = core::cpu_seconds();
  double unexplained = process - std::exchange(process_, process);
  std::map<int, Totals> earlier = std::exchange(threads_, {});
  for (const int thread : ids) {
    const Totals before = earlier[thread];
    Totals& now = threads_[thread] = before;
    now.running = core::cpu_seconds(cpu_clock_of(thread));
    const double ran = now.running - before.running;
    if (ran <= 0) continue;
    unexplained -= ran;
    // A kernel without this file leaves the totals as they were.
    std::uint64_t running_again = 0;
    std::ifstream(fmt::format("/proc/self/task/{}/schedstat", thread)) >> running_again >>
        now.ready_nanoseconds >> now.turns;
    const bool works = ran >= kShortestWorkingTurn * (now.turns - before.turns);
    sample.busy[thread] =
        ran + (works ? std::max(now.ready_nanoseconds - before.ready_nanoseconds, 0.0) / 1e9 : 0);
  }
  sample.of_ended_threads = std::max(unexplained, 0.0);
  return sample;
}

}  // namespace tensorcall::agents
