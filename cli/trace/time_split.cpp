#include "cli/trace/time_split.h"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

namespace tensorcall::cli {
namespace {

// These stand in the place of a thread's id. The first is the busiest of the threads that have no spans.
constexpr int kThreadsWithoutSpans = -1;
// Version 1 has one figure for all threads but the one that joined.
constexpr int kPooledThreads = -2;

}  // namespace

void TimeSplitter::on_thread_name(int thread, const std::string& name) {
  if (name.starts_with("tc-") && thread != file_.program_thread) workers_.insert(thread);
}

void TimeSplitter::on_span(int thread, const std::string& category, double start, double end) {
  State state = State::library;
  if (category == "handler" || category == "computing") state = State::own_code;
  if (category == "communicating") state = State::own_communication;
  if (category == "wait" || category == "waiting") state = State::wait;
  if (category == "handler") workers_.insert(thread);
  spans_[thread].push_back({start, end, state});
}

// The process's CPU comes first in each sample.
void TimeSplitter::on_counter(const std::string& name, double time, double value) {
  if (name == "CPU %") {
    ticks_.push_back(std::max(time, ticks_.back()));
    intervals_.emplace_back();
    if (file_.version == 1) add_busy(kPooledThreads, value);
  } else if (name == "program thread CPU %" && file_.version == 1) {
    add_busy(file_.program_thread, value);
    add_busy(kPooledThreads, -value);
  } else if (name == kOtherThreadsCounter) {
    add_busy(kThreadsWithoutSpans, value);
  } else if (name.starts_with("GPU ") && name.ends_with('%') && !intervals_.empty()) {
    intervals_.back().gpu_share = std::max(intervals_.back().gpu_share, std::min(value / 100, 1.0));
  }
}

void TimeSplitter::add_busy(int thread, double percent) {
  if (intervals_.empty() || percent == 0) return;
  intervals_.back().threads[thread].busy += percent / 100 * length_of(intervals_.size() - 1);
}

// Calls `add(interval, seconds)` for each interval that the time reaches into.
template <class Add>
void TimeSplitter::spread(double start, double end, Add add) {
  const auto next = std::upper_bound(ticks_.begin() + 1, ticks_.end(), start);
  for (std::size_t i = next - ticks_.begin() - 1; i != intervals_.size() && ticks_[i] < end; ++i)
    add(intervals_[i], std::max(std::min(end, ticks_[i + 1]) - std::max(start, ticks_[i]), 0.0));
}

std::vector<TimeSplitter::Stretch> TimeSplitter::innermost(std::vector<Stretch> spans) {
  std::ranges::sort(spans, {}, [](const Stretch& each) { return std::pair(each.start, -each.end); });
  std::vector<Stretch> stretches;
  std::vector<Stretch> open;
  double now = 0;
  const auto advance_to = [&](double time) {
    for (; !open.empty(); open.pop_back()) {
      const double end = std::min(open.back().end, time);
      if (end > now) stretches.push_back({std::exchange(now, end), end, open.back().state});
      if (open.back().end > time) break;
    }
    now = time;
  };
  for (const Stretch& span : spans) {
    advance_to(span.start);
    open.push_back(span);
  }
  advance_to(INFINITY);
  return stretches;
}

// A long wait for a processor is booked when it ends, and belongs to the intervals before.
void TimeSplitter::carry_excess_back() {
  for (std::size_t i = intervals_.size() - 1; i != 0; --i) {
    for (const auto& [thread, time] : intervals_[i].threads) {
      if (time.busy > length_of(i)) intervals_[i - 1].threads[thread].busy += time.busy - length_of(i);
    }
  }
}

void TimeSplitter::add_thread_times(int thread, const std::vector<Stretch>& stretches) {
  const int account = file_.version == 1 && thread != file_.program_thread ? kPooledThreads : thread;
  for (const Stretch& each : stretches) {
    spread(each.start, each.end, [&](Interval& interval, double seconds) {
      const auto found = interval.threads.find(account);
      if (found == interval.threads.end()) return;
      found->second.in_spans += seconds;
      if (each.state == State::own_code) found->second.in_own_code += seconds;
      if (each.state == State::library) found->second.in_library += seconds;
    });
  }
}

void TimeSplitter::add_phases(const std::vector<Stretch>& stretches) {
  std::vector<std::tuple<double, State, int>> edges = {{ticks_.back(), State::wait, 0}};
  for (const Stretch& each : stretches)
    edges.insert(edges.end(), {{each.start, each.state, 1}, {each.end, each.state, -1}});
  std::ranges::sort(edges);
  std::map<State, int> in;
  double before = ticks_.front();
  for (const auto& [time, state, change] : edges) {
    const bool has_traffic = in[State::library] > 0 || in[State::own_communication] > 0;
    Phase phase = in[State::wait] > 0 ? wait : no_span;
    if (has_traffic) phase = traffic;
    if (in[State::own_code] > 0) phase = has_traffic ? own_code_and_traffic : own_code;
    spread(std::exchange(before, time), time,
           [&](Interval& interval, double seconds) { interval.phases[phase] += seconds; });
    in[state] += change;
  }
}

// A thread has computed for no longer than it was busy, nor than it was in the program's code. So a handler
// that sleeps does not count, and neither does a thread that spins while it waits for a message.
double TimeSplitter::computing_in(std::size_t index) const {
  const Interval& interval = intervals_[index];
  double in_spans = 0;
  double outside_spans = 0;
  double of_other_threads = 0;
  for (const auto& [thread, time] : interval.threads) {
    const double busy = std::max(time.busy - time.in_library, 0.0);
    const double own = std::min(busy, time.in_own_code);
    in_spans += own;
    if (thread == kThreadsWithoutSpans) {
      of_other_threads = busy;
    } else if (thread != kPooledThreads && !workers_.contains(thread)) {
      outside_spans += std::min(busy - own, std::max(length_of(index) - time.in_spans, 0.0));
    }
  }
  // Handlers that run side by side count once.
  in_spans = std::min(in_spans, interval.phases[own_code] + interval.phases[own_code_and_traffic]);
  return std::max(in_spans + outside_spans, of_other_threads);
}

Split TimeSplitter::split_of(std::size_t index) const {
  Split split{};
  double to_take = computing_in(index);
  std::array left = intervals_[index].phases;
  for (double& seconds : left) {
    const double taken = std::min(seconds, to_take);
    split[computing] += taken;
    seconds -= taken;
    to_take -= taken;
  }
  const double asleep = left[own_code] + left[no_span];
  split[gpu_busy] = asleep * intervals_[index].gpu_share;
  split[idle] = asleep - split[gpu_busy];
  split[communicating] = left[own_code_and_traffic] + left[traffic];
  split[waiting] = left[wait];
  return split;
}

void TimeSplitter::finish(double end, const std::function<void(double, double, const Split&)>& add) {
  ticks_.push_back(std::max(end, ticks_.back()));
  intervals_.emplace_back();
  if (file_.version != 1) carry_excess_back();
  std::vector<Stretch> of_all_threads;
  for (auto& [thread, spans] : spans_) {
    const std::vector<Stretch> stretches = innermost(std::move(spans));
    add_thread_times(thread, stretches);
    of_all_threads.insert(of_all_threads.end(), stretches.begin(), stretches.end());
  }
  add_phases(of_all_threads);
  for (std::size_t i = 0; i != intervals_.size(); ++i) add(ticks_[i], ticks_[i + 1], split_of(i));
}

}  // namespace tensorcall::cli
