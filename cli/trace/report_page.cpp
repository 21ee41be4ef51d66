#include "cli/trace/report_page.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include <fmt/core.h>

#include "cli/common/display.h"
#include "cli/trace/report_summary.h"

namespace tensorcall::cli {
namespace {

constexpr std::size_t kSlices = 300;
constexpr std::size_t kLongestList = 40;
constexpr const char* kDropped = "dropped events";

struct Legend {
  const char* style;
  const char* title;
};
// By Activity.
constexpr std::array<Legend, activity_count> kLegends = {{{"computing", "computing"},
                                                          {"gpu", "GPU busy"},
                                                          {"communicating", "communicating"},
                                                          {"waiting", "waiting"},
                                                          {"idle", "idle"}}};

constexpr std::string_view kPageHead = R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>tensorcall report</title>
<style>
body { font: 14px/1.4 system-ui, sans-serif; color: #222; max-width: 1100px; margin: 24px auto; padding: 0 16px }
h1 { font-size: 22px } h2 { font-size: 17px; margin-top: 28px }
table { border-collapse: collapse; width: 100% } tr + tr { border-top: 1px solid #e4e4e4 }
th, td { padding: 4px 10px 4px 0; text-align: left; overflow-wrap: anywhere }
.figure { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
.strip { width: 48%; padding-left: 10px } .strip svg { width: 100%; height: 28px; display: block }
.computing { color: #2a9d68 } .gpu { color: #8e5fc7 } .communicating { color: #e07b1a }
.waiting { color: #8fb4e3 } .idle { color: #dcdfe3 } .note { color: #666 }
.calls td { min-width: 9em; vertical-align: top } .calls .figure { min-width: 0; padding-right: 18px }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(330px, 1fr)); gap: 12px 20px }
figure { margin: 8px 0 0 } figcaption { font-weight: 600 } text { font-size: 11px; fill: #666 }
path { fill: currentColor } line { stroke: #e4e4e4 } polyline { fill: none; stroke: currentColor; stroke-width: 1.3 }
</style>
)";

std::string escaped(std::string_view text) {
  std::string safe;
  for (const char each : printable(text))
    safe += std::string_view("<>&\"'").find(each) == std::string_view::npos ? std::string(1, each)
                                                                            : fmt::format("&#{};", int{each});
  return safe;
}

// The least of 1, 2 or 5 times a power of ten that covers `span` in that many steps.
double step_for(double span, int steps) {
  const double least = span > 0 ? span / steps : 1;
  const double power = std::pow(10, std::floor(std::log10(least)));
  return power * (least <= power ? 1 : least <= 2 * power ? 2 : least <= 5 * power ? 5 : 10);
}

// By the golden angle, so that neighbours differ however many there are.
std::string colour_of(std::size_t index) {
  return fmt::format("color: hsl({}, 65%, 45%)", (215 + 137 * index) % 360);
}

class Page {
 public:
  explicit Page(const std::vector<TracedRank>& run) : run_(run) {
    for (const TracedRank& rank : run) length_ = std::max(length_, (rank.last + rank.shift) / 1e6);
    for (const TracedRank& rank : run) ranks_.emplace_back(rank, length_, kSlices);
  }

  std::string html() const {
    return fmt::format("{}<h1>tensorcall report: {} ranks, {}</h1>\n{}{}{}{}{}{}{}</html>\n", kPageHead,
                       run_.size(), in_time(length_), warnings(), splits(), unfinished_calls(),
                       failed_calls(), charts(), slowest_calls(), totals());
  }

 private:
  std::string label(std::size_t index) const { return escaped(run_[index].file.label()); }

  std::string warnings() const {
    std::string html;
    for (std::size_t i = 0; i != ranks_.size(); ++i) {
      if (!run_[i].is_whole)
        html += fmt::format("<p>The trace of {} breaks off: it was killed, or was still running.</p>\n",
                            label(i));
      if (const auto dropped = ranks_[i].curves.find(kDropped); dropped != ranks_[i].curves.end())
        html += fmt::format(
            "<p>The trace of {} lacks {:.0f} events, which came faster than they could be written.</p>\n",
            label(i), dropped->second.back().value);
    }
    if (has_old_trace())
      html +=
          "<p>An earlier release wrote traces of this run. They do not record which calls failed, and their "
          "split is a rougher one.</p>\n";
    return html;
  }

  bool has_old_trace() const {
    return std::ranges::any_of(run_, [](const TracedRank& each) { return each.file.version == 1; });
  }

  std::string splits() const {
    const bool has_gpu =
        std::ranges::any_of(ranks_, [](const RankSummary& each) { return each.in_all[gpu_busy] > 0; });
    std::vector<Activity> shown = {computing, gpu_busy, communicating, waiting, idle};
    if (!has_gpu) std::erase(shown, gpu_busy);
    std::string html = "<h2>Where the time goes</h2>\n<table id=split><tr><th>";
    for (const Activity each : shown)
      html += fmt::format("<th class=figure><span class={}>&#9632;</span> {}", kLegends[each].style,
                          kLegends[each].title);
    html += "<th class=strip>from start to end\n";
    for (std::size_t i = 0; i != ranks_.size(); ++i) {
      const Split& split = ranks_[i].in_all;
      html += "<tr><td>" + label(i);
      for (const Activity each : shown)
        html += fmt::format("<td class=figure title='{}'>{:.1f}%", in_time(split[each]),
                            100 * split[each] / std::max(std::reduce(split.begin(), split.end()), 1e-9));
      html += "<td class=strip>" + strip(ranks_[i]) + "\n";
    }
    return fmt::format(
        "{}</table>\n<p class=note>A rank is computing while your code uses a processor, waiting while it "
        "waits for a peer, and idle while it sleeps or blocks.{}</p>\n",
        html,
        has_gpu ? " If a GPU is working then, perhaps for another process, it counts as GPU busy." : "");
  }

  // Each activity is drawn up to its sum with those before it, and the last is drawn first.
  std::string strip(const RankSummary& rank) const {
    std::string html = fmt::format("<svg viewBox='0 0 {} 100' preserveAspectRatio=none>", kSlices);
    for (std::size_t count = activity_count; count != 0; --count) {
      html += fmt::format("<path class={} d='M0 100", kLegends[count - 1].style);
      for (const Split& slice : rank.slices)
        html += fmt::format(
            "V{:.0f}h1", 100 - 100 * std::reduce(slice.begin(), slice.begin() + count) * kSlices / length_);
      html += "V100z'/>";
    }
    return html + "</svg>";
  }

  // A call, with the index of the trace that has it.
  struct Listed {
    std::size_t index;
    const TracedCall* call;
  };

  // A rank that was restarted has several traces, perhaps under several names.
  std::string label_of_peer(const TracedCall& call) const {
    if (call.peer < 0) return "a client";
    std::string found;
    for (std::size_t i = 0; i != run_.size(); ++i) {
      if (run_[i].file.rank == call.peer &&
          (found.empty() || (run_[i].first + run_[i].shift) / 1e6 <= call.start))
        found = label(i);
    }
    return found.empty() ? fmt::format("rank {}", call.peer) : found;
  }

  static std::string error_of(const TracedCall& call) { return call.error; }

  // `outcome` gives a row's last cell, as text. If the rows show fewer calls than `count`, the page says so.
  std::string call_table(const char* id, const char* title, const std::vector<Listed>& calls,
                         std::uint64_t count, const char* last_heading,
                         std::string (*outcome)(const TracedCall&)) const {
    if (calls.empty()) return {};
    const bool has_counts =
        std::ranges::any_of(calls, [](const Listed& each) { return each.call->count > 1; });
    std::string html = fmt::format(
        "<h2>{}</h2>\n<table id={} class=calls><tr><th>function<th>caller<th>callee<th class=figure>began at"
        "<th class=figure>lasted{}<th>{}\n",
        title, id, has_counts ? "<th class=figure>count" : "", last_heading);
    for (const auto& [index, call] : std::span(calls).first(std::min(calls.size(), kLongestList))) {
      std::string caller = label(index);
      std::string callee = label_of_peer(*call);
      if (call->is_served) caller.swap(callee);
      html += fmt::format("<tr><td>{}<td>{}<td>{}<td class=figure>{:.3f} s<td class=figure>{}{}<td>{}\n",
                          escaped(call->function), caller, callee, call->start,
                          call->seconds > 0 ? in_time(call->seconds) : "",
                          has_counts ? fmt::format("<td class=figure>{}", call->count) : "",
                          escaped(outcome(*call)));
      count -= call->count;
    }
    html += "</table>\n";
    if (has_counts)
      html += "<p class=note>Calls that are alike share a row, which has the first one's times.</p>\n";
    return count == 0 ? html : html + fmt::format("<p>{} more are not listed.</p>\n", count);
  }

  // The earliest come first, since they tend to be the cause of the others.
  std::pair<std::vector<Listed>, std::uint64_t> gather(NotableCalls::Groups NotableCalls::*groups) const {
    std::vector<Listed> calls;
    std::uint64_t count = 0;
    for (std::size_t i = 0; i != ranks_.size(); ++i) {
      count += (ranks_[i].calls.*groups).count;
      for (const auto& [key, call] : (ranks_[i].calls.*groups).listed) calls.push_back({i, &call});
    }
    const bool by_end = groups == &NotableCalls::failed;
    std::ranges::sort(
        calls, {}, [&](const Listed& each) { return each.call->start + (by_end ? each.call->seconds : 0); });
    return {calls, count};
  }

  std::string unfinished_calls() const {
    const auto [calls, count] = gather(&NotableCalls::unfinished);
    return call_table("unfinished", "Calls that never ended", calls, count, "when the trace ended",
                      [](const TracedCall& call) -> std::string {
                        return call.is_served ? "the handler was still running" : "the caller had no answer";
                      });
  }

  std::string failed_calls() const {
    const auto [calls, count] = gather(&NotableCalls::failed);
    if (count == 0 && !has_old_trace()) return "<p>The traces have no call that failed.</p>\n";
    return call_table("failed", "Calls that failed", calls, count, "error", error_of);
  }

  std::string slowest_calls() const {
    std::vector<Listed> calls;
    for (std::size_t i = 0; i != ranks_.size(); ++i) {
      for (const TracedCall& call : ranks_[i].calls.slowest) calls.push_back({i, &call});
    }
    std::ranges::sort(calls, std::greater(), [](const Listed& each) { return each.call->seconds; });
    calls.resize(std::min(calls.size(), NotableCalls::kSlowest));
    const bool has_errors =
        std::ranges::any_of(calls, [](const Listed& each) { return !each.call->error.empty(); });
    return call_table("slowest", "The slowest calls", calls, calls.size(), has_errors ? "error" : "",
                      error_of);
  }

  std::string charts() const {
    std::string html = "<h2>Resources</h2>\n<p>";
    // By name, the highest value. Curves that stay at 0 say nothing.
    std::map<std::string, double> peaks;
    for (std::size_t i = 0; i != ranks_.size(); ++i) {
      html += fmt::format("<span style='{}'>&#9632;</span>&nbsp;{} &emsp;", colour_of(i), label(i));
      for (const auto& [name, samples] : ranks_[i].curves) {
        for (const auto& sample : thinned(samples)) peaks[name] = std::max(peaks[name], sample.value);
      }
    }
    html += "</p>\n<div class=charts>\n";
    for (const auto& [name, peak] : peaks) {
      if (peak > 0 || name.starts_with("GPU")) html += chart(name, peak);
    }
    return html + "</div>\n";
  }

  // The mean in each slice.
  std::vector<RankSummary::Sample> thinned(const std::vector<RankSummary::Sample>& samples) const {
    std::vector<RankSummary::Sample> means;
    double count = 0;
    for (const auto& sample : samples) {
      if (means.empty() || sample.time - means.back().time >= length_ / kSlices) {
        means.push_back(sample);
        count = 0;
      }
      means.back().value += (sample.value - means.back().value) / ++count;
    }
    return means;
  }

  std::string chart(const std::string& name, double peak) const {
    constexpr double kLeft = 42, kRight = 342, kTop = 8, kBottom = 128;
    const double value_step = step_for(peak, 4);
    const double time_step = step_for(length_, 6);
    const int value_steps = std::max(1, static_cast<int>(std::ceil(peak / value_step)));
    const auto x = [&](double time) { return kLeft + (kRight - kLeft) * time / length_; };
    const auto y = [&](double value) {
      return kBottom - (kBottom - kTop) * value / (value_step * value_steps);
    };

    std::string html =
        fmt::format("<figure><figcaption>{}</figcaption><svg viewBox='0 0 360 148'>", escaped(name));
    for (int i = 0; i <= value_steps; ++i) {
      html += fmt::format(
          "<line x1='{0}' x2='{1}' y1='{2:.1f}' y2='{2:.1f}'/><text x='{0}' dx='-5' y='{2:.1f}' dy='4' "
          "text-anchor='end'>{3:g}</text>",
          kLeft, kRight, y(i * value_step), i * value_step);
    }
    for (int i = 0; i * time_step <= length_; ++i)
      html += fmt::format("<text x='{:.1f}' y='144' text-anchor='middle'>{:g} s</text>", x(i * time_step),
                          i * time_step);
    for (std::size_t i = 0; i != ranks_.size(); ++i) {
      const auto curve = ranks_[i].curves.find(name);
      if (curve == ranks_[i].curves.end()) continue;
      html += fmt::format("<polyline style='{}' points='", colour_of(i));
      for (const auto& [time, value] : thinned(curve->second))
        html += fmt::format("{:.1f},{:.1f} ", x(time), y(value));
      html += fmt::format("'><title>{}</title></polyline>", label(i));
    }
    return html + "</svg></figure>\n";
  }

  std::string totals() const {
    std::multimap<double, std::string, std::greater<>> rows;
    for (std::size_t i = 0; i != ranks_.size(); ++i) {
      for (const auto& [what, total] : ranks_[i].totals) {
        rows.emplace(
            total.seconds,
            fmt::format("<tr><td>{}<td>{}<td>{}<td class=figure>{}<td class=figure>{}<td class=figure>{}\n",
                        escaped(what.second), what.first, label(i), total.count, in_time(total.seconds),
                        in_time(total.seconds / static_cast<double>(total.count))));
      }
    }
    std::string html =
        "<h2>Calls, handlers and spans that took longest in all</h2>\n<table id=totals>"
        "<tr><th>name<th>kind<th>on<th class=figure>count<th class=figure>in all<th class=figure>mean\n";
    std::for_each_n(rows.begin(), std::min(rows.size(), kLongestList),
                    [&](const auto& row) { html += row.second; });
    return html + "</table>\n";
  }

  const std::vector<TracedRank>& run_;
  double length_ = 1e-6;
  std::vector<RankSummary> ranks_;
};

}  // namespace

void write_report(std::ostream& out, const std::vector<TracedRank>& run) { out << Page(run).html(); }

}  // namespace tensorcall::cli
