// Divides a rank's time among activities. Spans tell what its threads could have been doing, and the samples
// of their processor time tell how much of that was computing. docs/traces.md has the rules.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "cli/trace/trace_file.h"

namespace tensorcall::cli {

enum Activity : std::uint8_t { computing, gpu_busy, communicating, waiting, idle, activity_count };
// Seconds, by Activity.
using Split = std::array<double, activity_count>;

// It is evidence for the split, and gets no chart.
inline constexpr const char* kOtherThreadsCounter = "other threads busy %";

// Times are in seconds since the run began.
class TimeSplitter {
 public:
  TimeSplitter(const TraceFile& file, double start) : file_(file), ticks_{start} {}

  // These take a trace's events in its order.
  void on_thread_name(int thread, const std::string& name);
  void on_span(int thread, const std::string& category, double start, double end);
  void on_counter(const std::string& name, double time, double value);
  void on_thread_counter(int thread, double percent) { add_busy(thread, percent); }

  // Calls `add` for each interval between two samples, up to `end`.
  void finish(double end, const std::function<void(double start, double end, const Split&)>& add);

 private:
  // What a thread is in, by its innermost span.
  enum class State : std::uint8_t { own_code, library, own_communication, wait };

  struct Stretch {
    double start, end;
    State state;
  };

  // Seconds of one interval. `busy` is the processor's evidence, and the others come from spans.
  struct ThreadTime {
    double busy = 0;
    double in_own_code = 0;
    double in_library = 0;
    double in_spans = 0;
  };

  // Seconds of one interval, by what any of the rank's threads is in. Computing is taken from them in order.
  enum Phase : std::uint8_t { own_code, own_code_and_traffic, no_span, wait, traffic, phase_count };

  struct Interval {
    std::array<double, phase_count> phases{};
    // By thread, only for those that were busy.
    std::map<int, ThreadTime> threads;
    double gpu_share = 0;
  };

  static std::vector<Stretch> innermost(std::vector<Stretch> spans);
  void add_busy(int thread, double percent);
  double length_of(std::size_t interval) const { return ticks_[interval + 1] - ticks_[interval]; }
  template <class Add>
  void spread(double start, double end, Add add);
  void carry_excess_back();
  void add_thread_times(int thread, const std::vector<Stretch>& stretches);
  void add_phases(const std::vector<Stretch>& stretches);
  double computing_in(std::size_t index) const;
  Split split_of(std::size_t index) const;

  const TraceFile& file_;
  // The bounds of the intervals.
  std::vector<double> ticks_;
  std::vector<Interval> intervals_;
  std::map<int, std::vector<Stretch>> spans_;
  // The library's threads, whose time outside a handler or a program's span is no computing.
  std::set<int> workers_;
};

}  // namespace tensorcall::cli
