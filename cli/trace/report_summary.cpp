#include "cli/trace/report_summary.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

namespace tensorcall::cli {
namespace {

// What can be so for a while. The first three index a Split.
enum State : std::uint8_t { computing, communicating, waiting, program_in_span, program_busy, state_count };

// Below it, a program's thread that is in no span is asleep.
constexpr double kBusyPercent = 2;

struct Stretch {
  double start, end;
  State state;
};

State state_in(const std::string& category) {
  if (category == "handler" || category == "computing") return computing;
  return category == "wait" || category == "waiting" ? waiting : communicating;
}

// A thread is in the state of its innermost span.
void add_innermost(std::vector<Stretch>& spans, std::vector<Stretch>& stretches) {
  std::ranges::sort(spans, {}, [](const Stretch& each) { return std::pair(each.start, -each.end); });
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
}

// Calls `add(start, end, activity)` for all the time that the stretches reach over.
template <class Add>
void sweep(const std::vector<Stretch>& stretches, Add add) {
  std::vector<std::tuple<double, State, int>> edges;
  for (const Stretch& each : stretches)
    edges.insert(edges.end(), {{each.start, each.state, 1}, {each.end, each.state, -1}});
  std::ranges::sort(edges);
  std::array<int, state_count> in{};
  double before = std::get<0>(edges.front());
  for (const auto& [time, state, change] : edges) {
    const bool computes = in[computing] > 0 || (in[program_busy] > 0 && in[program_in_span] == 0);
    add(std::exchange(before, time), time,
        computes                ? computing
        : in[communicating] > 0 ? communicating
                                : waiting);
    in[state] += change;
  }
}

}  // namespace

RankSummary::RankSummary(const TracedRank& rank, double length, std::size_t slice_count)
    : slices(slice_count) {
  const auto run_time = [&](double own) { return std::clamp((own + rank.shift) / 1e6, 0.0, length); };
  std::vector<Stretch> stretches = {{run_time(rank.first), run_time(rank.last), waiting}};
  std::map<int, std::vector<Stretch>> threads;
  std::unordered_map<std::string, double> open_calls;
  const auto count = [&](const std::string& kind, const std::string& name, double seconds) {
    Total& total = totals[{kind, name}];
    total = {total.count + 1, total.seconds + seconds};
  };
  rank.read([&](const Json& event) {
    if (!event.contains("ts")) return;
    const std::string phase = event.at("ph");
    const std::string category = event.value("cat", "");
    const double start = run_time(event["ts"]);
    if (phase == "C") curves[event.at("name")].push_back({start, event.at("args").at("value")});
    if (phase == "b" && category == "call") open_calls[event.at("id2").at("local")] = start;
    if (phase == "e" && category == "call") {
      if (const auto call = open_calls.extract(event.at("id2").at("local")))
        count("call", event.at("name"), start - call.mapped());
    }
    if (phase != "X") return;
    const double end = run_time(event["ts"].get<double>() + event.value("dur", 0.0));
    threads[event.at("tid")].push_back({start, end, state_in(category)});
    if (event.at("tid") == rank.file.program_thread) stretches.push_back({start, end, program_in_span});
    if (category == "handler") count("handler", event.at("name"), end - start);
    if (std::ranges::count(kActivities, category) != 0) count("span", event.at("name"), end - start);
  });

  for (auto& [thread, spans] : threads) add_innermost(spans, stretches);
  double sampled_until = run_time(rank.first);
  for (const Sample& sample : curves["program thread CPU %"]) {
    if (sample.value >= kBusyPercent) stretches.push_back({sampled_until, sample.time, program_busy});
    sampled_until = sample.time;
  }
  const double width = length / static_cast<double>(slice_count);
  sweep(stretches, [&](double start, double end, State activity) {
    in_all[activity] += end - start;
    for (auto i = static_cast<std::size_t>(start / width); i < slice_count && start < end; ++i) {
      const double stop = std::min(end, static_cast<double>(i + 1) * width);
      slices[i][activity] += stop - start;
      start = stop;
    }
  });
}

}  // namespace tensorcall::cli
