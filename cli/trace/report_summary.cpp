#include "cli/trace/report_summary.h"

#include <algorithm>
#include <unordered_map>

namespace tensorcall::cli {
namespace {

template <class T>
T argument_of(const Json& event, const char* name, T otherwise) {
  return event.contains("args") ? event["args"].value(name, otherwise) : otherwise;
}

TracedCall call_of(const Json& event, double start, double end) {
  return {.function = event.at("name"),
          .peer = argument_of(event, "peer", -1),
          .start = start,
          .seconds = end - start};
}

}  // namespace

RankSummary::RankSummary(const TracedRank& rank, double length, std::size_t slice_count)
    : slices(slice_count) {
  const auto run_time = [&](double own) { return std::clamp((own + rank.shift) / 1e6, 0.0, length); };
  TimeSplitter splitter(rank.file, run_time(rank.first));
  // By category and id, when each began.
  std::unordered_map<std::string, double> flights;
  rank.read([&](const Json& event) {
    const std::string phase = event.at("ph");
    if (phase == "M" && event.at("name") == "thread_name")
      splitter.on_thread_name(event.at("tid"), event.at("args").at("name"));
    if (!event.contains("ts")) return;
    const std::string category = event.value("cat", "");
    const double time = run_time(event["ts"]);
    if (phase == "C" && event.contains("id")) {
      splitter.on_thread_counter(std::stoi(event["id"].get<std::string>()), event.at("args").at("value"));
    } else if (phase == "C") {
      if (event.at("name") != kOtherThreadsCounter)
        curves[event.at("name")].push_back({time, event.at("args").at("value")});
      splitter.on_counter(event.at("name"), time, event.at("args").at("value"));
    } else if (phase == "X") {
      const double end = run_time(event["ts"].get<double>() + event.value("dur", 0.0));
      splitter.on_span(event.at("tid"), category, time, end);
      add_span(event, time, end);
    } else if (phase == "b" || phase == "e") {
      const std::string key = category + event.at("id2").at("local").get<std::string>();
      if (phase == "b") {
        flights[key] = time;
      } else if (const auto begun = flights.extract(key)) {
        add_flight(event, begun.mapped(), time);
      }
    }
  });
  splitter.finish(run_time(rank.last), [&](double start, double end, const Split& split) {
    add_split(start, end, split, length / static_cast<double>(slice_count));
  });
}

void RankSummary::count(const std::string& kind, const std::string& name, double seconds) {
  Total& total = totals[{kind, name}];
  total = {total.count + 1, total.seconds + seconds};
}

void RankSummary::add_span(const Json& event, double start, double end) {
  const std::string category = event.value("cat", "");
  if (category == "computing" || category == "communicating" || category == "waiting")
    count("span", event.at("name"), end - start);
  if (category != "handler") return;
  count("handler", event.at("name"), end - start);
  if (!argument_of(event, "unfinished", false)) return;
  TracedCall call = call_of(event, start, end);
  call.is_served = true;
  calls.on_unfinished(call);
}

void RankSummary::add_flight(const Json& event, double start, double end) {
  const std::string category = event.value("cat", "");
  TracedCall call = call_of(event, start, end);
  if (category == "failure") {
    call.error = std::exchange(call.function, argument_of(event, "function", std::string()));
    calls.on_failure(call);
  } else if (category == "call") {
    count("call", call.function, call.seconds);
    argument_of(event, "unfinished", false) ? calls.on_unfinished(call) : calls.on_end(call);
  }
}

// Nothing tells when in the interval each activity took place, so its slices share them evenly.
void RankSummary::add_split(double start, double end, const Split& split, double slice_width) {
  for (std::size_t activity = 0; activity != split.size(); ++activity) in_all[activity] += split[activity];
  const double whole = end - start;
  for (auto i = static_cast<std::size_t>(start / slice_width); i < slices.size() && start < end; ++i) {
    const double stop = std::min(end, static_cast<double>(i + 1) * slice_width);
    for (std::size_t activity = 0; activity != split.size(); ++activity)
      slices[i][activity] += split[activity] * (stop - start) / whole;
    start = stop;
  }
}

}  // namespace tensorcall::cli
