#include "cli/top/screen.h"

#include <algorithm>
#include <limits>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "cli/common/display.h"
#include "cli/waits/wait_report.h"

namespace tensorcall::cli {
namespace {

class Section {
 public:
  explicit Section(Row heading) : heading_(std::move(heading)) {}

  void add(double importance, Row row) { rows_.emplace_back(importance, std::move(row)); }
  // With its heading, and the empty line that parts it from the next.
  std::size_t lines() const noexcept { return rows_.size() + 2; }

  std::string text(std::size_t most_lines) {
    const std::size_t all = rows_.size();
    if (lines() > most_lines) {
      std::ranges::stable_sort(rows_, std::greater(), [](const auto& each) { return each.first; });
      rows_.resize(std::min(all, std::max<std::size_t>(most_lines, 4) - 3));
    }
    std::vector<Row> shown = {heading_};
    for (auto& [importance, row] : rows_) shown.push_back(std::move(row));
    if (rows_.size() != all)
      shown.push_back({fmt::format("and {} more, which --once shows", all - rows_.size())});
    return table_of(shown);
  }

 private:
  Row heading_;
  std::vector<std::pair<double, Row>> rows_;
};

std::string shortened(const std::string& name) {
  return name.size() > 40 ? fmt::format("{:.37}...", name) : name;
}

std::string latency_in(const Json& calls, const char* key) {
  const double seconds = calls.at("latency").at(key);
  return seconds == 0 ? "-" : in_time(seconds);
}

std::string rate_in(const Json& figures, const char* key) {
  return figures.contains(key) ? fmt::format("{:.0f}", figures[key].get<double>()) : "-";
}

std::string gpus_in(const Json& member) {
  Row each;
  for (const Json& gpu : member.at("gpus"))
    each.push_back(fmt::format("{}: {}% {}", gpu.at("index").dump(),
                               gpu.at("percent").is_null() ? "?" : gpu["percent"].dump(),
                               in_bytes(gpu.at("used_bytes"))));
  return each.empty() ? "-" : fmt::format("{}", fmt::join(each, ", "));
}

// Its age, and what it is.
std::pair<double, std::string> oldest_call_of(const Json& member) {
  std::pair<double, std::string> oldest = {-1, member.at("in_shutdown") ? "none: in shutdown" : "none"};
  for (const auto& [rank, peer] : member.at("stats").at("peers").items()) {
    for (const auto& [name, function] : peer.at("functions").items()) {
      const Json& made = function.at("made");
      if (const double age = made.at("oldest"); made.at("in_flight") != 0 && age > oldest.first)
        oldest = {age, fmt::format("{} on rank {}: {}", in_time(age), rank, shortened(name))};
    }
  }
  return oldest;
}

void add_member(const Json& member, Section& section) {
  const Json& stats = member.at("stats");
  const auto count = [&](const char* key) { return stats.at(key).get<double>(); };
  const auto [age, oldest] = oldest_call_of(member);
  section.add(age,
              {member["rank"].dump(), member["name"], oldest, rate_in(member, "cpu_percent"),
               in_bytes(member.at("resident_bytes")), gpus_in(member),
               in_bytes(count("host_pool_bytes") + count("shared_pool_bytes") + count("cuda_pool_bytes")),
               fmt::format("{:.0f}/{:.0f}/{:.0f}", count("running_handlers"), count("waiting_handlers"),
                           count("queued_handlers")),
               fmt::format("{}/{}", member.value("host", ""), member.value("pid", 0))});
}

void add_peers(const Json& member, Section& section) {
  for (const auto& [rank, peer] : member.at("stats").at("peers").items()) {
    const Json& made = peer.at("made");
    const auto traffic = [](const Json& way) {
      return fmt::format("{} ({}/s)", in_bytes(way.at("wire_bytes")),
                         in_bytes(way.value("wire_bytes_per_s", 0.0)));
    };
    section.add(
        peer.at("sent").value("wire_bytes_per_s", 0.0),
        {member["rank"].dump(), rank, peer.at("transport"), made.at("calls").dump(), made.at("errors").dump(),
         made.at("in_flight").dump(), peer.at("backlog_calls").dump(), latency_in(made, "p50"),
         latency_in(made, "p99"), traffic(peer.at("sent")), traffic(peer.at("received"))});
  }
}

std::string modes_in(const Json& calls) {
  Row modes;
  for (const auto& [mode, count] : calls.at("sent").at("messages").items()) {
    if (count != 0 || calls.at("received").at("messages").at(mode) != 0) modes.push_back(mode);
  }
  return fmt::format("{}", fmt::join(modes, ","));
}

void add_functions(const Json& member, Section& section) {
  for (const auto& [name, function] : member.at("stats").at("functions").items()) {
    for (const char* side : {"made", "served"}) {
      const Json& calls = function.at(side);
      if (calls.at("calls") == 0) continue;
      const auto both_ways = [&](const char* key) {
        return in_bytes(calls.at("sent").value(key, 0.0) + calls.at("received").value(key, 0.0));
      };
      section.add(
          calls.value("calls_per_s", 0.0) + calls.value("in_flight", 0.0),
          {member["rank"].dump(), shortened(name), side, calls["calls"].dump(), rate_in(calls, "calls_per_s"),
           calls.at("errors").dump(), latency_in(calls, "p50"), latency_in(calls, "p99"),
           both_ways("payload_bytes"), both_ways("wire_bytes"),
           fmt::format("{} {}", fmt::join(function.at("transports").get<Row>(), ","), modes_in(calls))});
    }
  }
}

std::string first_lines(const std::string& text, std::size_t most) {
  if (std::cmp_less_equal(std::ranges::count(text, '\n'), most)) return text;
  std::size_t end = 0;
  for (std::size_t line = 1; line < most; ++line) end = text.find('\n', end) + 1;
  return text.substr(0, end) + "and more, which --once shows\n";
}

}  // namespace

std::string top_screen(const Json& members, const Json& wait_report, std::size_t most_lines) {
  Section ranks({"RANK", "NAME", "OLDEST CALL IN FLIGHT", "CPU%", "MEMORY", "GPU", "POOLS", "RUN/WAIT/QUEUE",
                 "HOST/PID"});
  Section peers(
      {"RANK", "PEER", "OVER", "CALLS", "ERRORS", "IN FLIGHT", "BACKLOG", "P50", "P99", "SENT", "RECEIVED"});
  Section functions(
      {"RANK", "FUNCTION", "SIDE", "CALLS", "/S", "ERRORS", "P50", "P99", "PAYLOAD", "WIRE", "OVER, AS"});
  for (const Json& member : members) {
    if (member["state"] != "answers") {
      ranks.add(std::numeric_limits<double>::max(),
                {member["rank"].dump(), member["name"], member["reason"]});
      continue;
    }
    add_member(member, ranks);
    add_peers(member, peers);
    add_functions(member, functions);
  }
  const std::size_t for_ranks = std::min(ranks.lines(), most_lines / 2);
  // Two sections take this much at the least.
  constexpr std::size_t kForOthers = 8;
  constexpr std::size_t kChainsOnTerminal = 3;
  const std::string waits =
      first_lines(wait_report_text(wait_report, most_lines == SIZE_MAX ? SIZE_MAX : kChainsOnTerminal),
                  std::max(most_lines - for_ranks, kForOthers + 1) - kForOthers);
  const std::size_t rest =
      most_lines - std::min<std::size_t>(for_ranks + std::ranges::count(waits, '\n'), most_lines);
  const std::size_t for_peers = std::min(peers.lines(), rest - std::min(functions.lines(), rest / 2));
  return ranks.text(for_ranks) + waits + "\n" + peers.text(for_peers) + "\n" +
         functions.text(rest - for_peers);
}

}  // namespace tensorcall::cli
