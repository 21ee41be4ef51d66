#include "bench/harness/silence.h"

#include <unistd.h>

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <thread>

#include <fmt/core.h>

namespace tensorcall::bench {
namespace {

constexpr Seconds kQuietTime{0.01};
// The pauses leave room for few calls.
constexpr int kStretch = 5;

// By a thread's folder in /proc.
using Switches = std::map<std::string, std::int64_t>;

// Both those that a thread asks for and those that are forced on it.
void read_switches(pid_t process, Switches& switches) {
  for (const auto& thread : std::filesystem::directory_iterator(fmt::format("/proc/{}/task", process))) {
    std::ifstream status(thread.path() / "status");
    std::int64_t count = 0;
    for (std::string line; std::getline(status, line);) {
      if (line.starts_with("voluntary_ctxt_switches:") || line.starts_with("nonvoluntary_ctxt_switches:"))
        count += std::stoll(line.substr(line.find(':') + 1));
    }
    if (count > 0) switches[thread.path()] = count;
  }
}

// Sleeps before each call, and counts the switches of both processes over whole rounds of a pause and a call.
// So what a library's threads do during the silence counts too.
class Pauses {
 public:
  explicit Pauses(pid_t server) : server_(server) {}

  void pause() {
    if (pauses_ % kPausesPerReading == kWarmUp) {
      // A thread that has ended keeps its last reading.
      for (const pid_t process : {::getpid(), server_}) read_switches(process, last_);
      if (pauses_ == kWarmUp) first_ = last_;
      counted_ = pauses_ - kWarmUp;
    }
    ++pauses_;
    std::this_thread::sleep_for(kQuietTime);
  }

  // Each pause is one switch, which is left out.
  double switches_per_call() const {
    if (counted_ == 0) throw std::runtime_error("there were too few calls to count their context switches");
    return static_cast<double>(sum(last_) - sum(first_)) / counted_ - 1;
  }

 private:
  static constexpr int kWarmUp = 4;
  // Reading takes long enough to disturb the end of the call before it.
  static constexpr int kPausesPerReading = 8;

  static std::int64_t sum(const Switches& switches) {
    std::int64_t total = 0;
    for (const auto& [thread, count] : switches) total += count;
    return total;
  }

  pid_t server_;
  int pauses_ = 0;
  int counted_ = 0;
  Switches first_;
  Switches last_;
};

}  // namespace

Scenario after(const Silence& silence, Scenario echo) {
  echo.name.replace(0, echo.name.find('/'), silence.section);
  echo.sizes = {sizeof(Stamp)};
  echo.measure = [measure = std::move(echo.measure)](Trial trial) {
    Pauses pauses(trial.server);
    trial.pause = [&pauses] { pauses.pause(); };
    trial.duration *= kStretch;
    Counters counters = measure(trial);
    counters["switches_per_call"] = pauses.switches_per_call();
    return counters;
  };
  return echo;
}

}  // namespace tensorcall::bench
