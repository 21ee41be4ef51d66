#include "cli/trace/trace_set.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <unordered_map>

#include <fmt/core.h>

#include "cli/common/display.h"

namespace tensorcall::cli {
namespace {

namespace fs = std::filesystem;

// By the indices of a sender's file and a receiver's: the least of a message's arrival minus its departure,
// each by its own clock.
using Delays = std::map<std::pair<std::size_t, std::size_t>, double>;

std::vector<fs::path> traces_in(const fs::path& folder) {
  std::vector<fs::path> paths;
  for (const fs::path& path : fs::directory_iterator(folder)) {
    if (path.filename().native().starts_with("rank") && path.extension() == ".json") paths.push_back(path);
  }
  return paths;
}

// Fills in each rank's times.
Delays scan(std::vector<TracedRank>& ranks) {
  struct End {
    std::size_t file;
    double time;
  };
  std::unordered_map<std::uint64_t, End> unpaired;
  Delays delays;
  for (std::size_t i = 0; i != ranks.size(); ++i) {
    TracedRank& rank = ranks[i];
    rank.first = INFINITY;
    rank.is_whole = rank.file.read([&](const Json& event) {
      if (!event.contains("ts")) return;
      const End here = {i, event["ts"]};
      rank.first = std::min(rank.first, here.time);
      rank.last = std::max(rank.last, here.time + event.value("dur", 0.0));
      const std::string phase = event.at("ph");
      if (phase != "s" && phase != "f") return;
      const auto [other, is_first] =
          unpaired.try_emplace(std::stoull(event.at("id").get<std::string>(), nullptr, 16), here);
      if (is_first) return;
      const auto [from, to] = phase == "s" ? std::pair(here, other->second) : std::pair(other->second, here);
      double& least = delays.try_emplace({from.file, to.file}, INFINITY).first->second;
      least = std::min(least, to.time - from.time);
      unpaired.erase(other);
    });
  }
  return delays;
}

// What to add to the times of `next` to get those of `known`, and how good the evidence is: 0 for none.
// Messages that have gone both ways give it to within half their quickest round trip, as in NTP.
std::pair<int, double> offset_between(const std::vector<TracedRank>& ranks, const Delays& delays,
                                      std::size_t known, std::size_t next) {
  const TraceFile& a = ranks[known].file;
  const TraceFile& b = ranks[next].file;
  const auto there = delays.find({known, next});
  const auto back = delays.find({next, known});
  const double by_wall = b.wall_offset - a.wall_offset;
  const bool overlaps =
      ranks[next].first + by_wall <= ranks[known].last && ranks[known].first <= ranks[next].last + by_wall;
  const bool has_met = there != delays.end() || back != delays.end();
  if (a.clock == b.clock) return {overlaps || has_met ? 4 : 0, 0};
  if (there != delays.end() && back != delays.end()) return {3, (back->second - there->second) / 2};
  if (there != delays.end()) return {2, std::max(by_wall, -there->second)};
  if (back != delays.end()) return {2, std::min(by_wall, back->second)};
  return {overlaps ? 1 : 0, by_wall};
}

// Starts with the rank that has ended last, and adds the one that is best tied to those so far, while there
// is one.
std::vector<TracedRank> align(std::vector<TracedRank>& ranks, const Delays& delays, bool takes_all) {
  struct Tie {
    int strength = -1;
    double shift = 0;
  };
  std::map<std::size_t, Tie> waiting;
  for (std::size_t i = 0; i != ranks.size(); ++i) {
    if (ranks[i].first <= ranks[i].last) waiting[i] = {};
  }
  std::vector<TracedRank> run;
  auto next = std::ranges::max_element(waiting, {}, [&](const auto& each) {
    return ranks[each.first].last + ranks[each.first].file.wall_offset;
  });
  while (next != waiting.end() && (takes_all || next->second.strength != 0)) {
    const std::size_t known = next->first;
    ranks[known].shift = next->second.shift;
    run.push_back(ranks[known]);
    waiting.erase(next);
    for (auto& [other, tie] : waiting) {
      const auto [strength, offset] = offset_between(ranks, delays, known, other);
      if (strength > tie.strength) tie = {strength, ranks[known].shift + offset};
    }
    next = std::ranges::max_element(waiting, {}, [](const auto& each) { return each.second.strength; });
  }
  return run;
}

}  // namespace

void TracedRank::read(const std::function<void(Json&)>& visit) const {
  // By category and id.
  std::map<std::string, Json> begun;
  const auto end = [&](Json& beginning, double time) {
    if (beginning["ph"] == "B") {
      beginning.update({{"ph", "X"}, {"dur", std::round(1000 * (time - beginning.value("ts", 0.0))) / 1000}});
      beginning.erase("id");
    } else {
      beginning.update({{"ph", "e"}, {"ts", time}});
    }
    visit(beginning);
  };
  file.read([&](Json& event) {
    const std::string phase = event.at("ph");
    if (phase != "B" && phase != "E" && phase != "b" && phase != "e") return visit(event);
    const std::string key = event.value("cat", "") + event.at(event.contains("id") ? "id" : "id2").dump();
    if (phase == "B" || phase == "b") begun[key] = event;
    if (phase == "b") visit(event);
    if (phase == "B" || phase == "b") return;
    if (const auto open = begun.extract(key)) end(open.mapped(), event.at("ts"));
  });
  for (auto& [key, beginning] : begun) {
    beginning["args"]["unfinished"] = true;
    end(beginning, last);
  }
}

std::vector<TracedRank> read_run(const std::vector<fs::path>& paths) {
  const bool is_folder = std::ranges::all_of(paths, [](const fs::path& each) { return is_directory(each); });
  std::vector<TracedRank> found;
  for (const fs::path& given : paths) {
    for (const fs::path& path : is_directory(given) ? traces_in(given) : std::vector{given}) {
      if (const auto file = TraceFile::open(path)) found.push_back({*file});
    }
  }
  std::vector<TracedRank> run = align(found, scan(found), !is_folder);
  if (run.empty())
    throw std::runtime_error(fmt::format(
        "{} holds no trace: run the job with TENSORCALL_TRACE set to a folder", paths.front().native()));
  if (run.size() != found.size())
    fmt::print(
        stderr,
        "tensorcall: left out {} files of earlier runs or without events; name files to choose others\n",
        found.size() - run.size());

  const auto start_of = [](const TracedRank& each) { return each.first + each.shift; };
  std::ranges::sort(run, {},
                    [&](const TracedRank& each) { return std::pair(each.file.rank, start_of(each)); });
  const double start = start_of(*std::ranges::min_element(run, {}, start_of));
  for (TracedRank& rank : run) {
    rank.shift -= start;
    if (!rank.is_whole)
      fmt::print(stderr, "tensorcall: the trace of {} breaks off: it was killed, or still runs\n",
                 printable(rank.file.label()));
  }
  return run;
}

}  // namespace tensorcall::cli
