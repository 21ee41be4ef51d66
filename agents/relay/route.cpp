#include "agents/relay/route.h"

#include <algorithm>
#include <map>
#include <string_view>

namespace tensorcall::agents::relay {
namespace {

constexpr std::uint64_t kSmallestChunk = std::uint64_t{64} << 10;
constexpr std::uint64_t kLargestChunk = std::uint64_t{1} << 20;
// A machine gets several chunks at once if its link has lanes, so they must be a small part of its share.
constexpr std::uint64_t kChunksPerMachine = 64;
constexpr std::size_t kMostSources = 4;

}  // namespace

Route Route::plan(std::span<const std::string> machines, std::uint64_t bytes) {
  if (bytes < kFewestBytes) return {};
  Route route;
  // The stops on each machine, in the order in which the machines first come.
  std::vector<std::vector<std::size_t>> groups;
  std::map<std::string_view, std::size_t> group_of;
  for (std::size_t target = 0; target != machines.size(); ++target) {
    if (machines[target].empty()) continue;
    const auto [group, is_new] = group_of.emplace(machines[target], groups.size());
    if (is_new) groups.emplace_back();
    groups[group->second].push_back(route.stops.size());
    route.stops.push_back({.target = target});
  }
  if (route.stops.size() < 2) return {};
  const std::uint64_t wanted = bytes / (kChunksPerMachine * groups.size()) / kSmallestChunk * kSmallestChunk;
  route.chunk_bytes = std::clamp(wanted, kSmallestChunk, kLargestChunk);
  const std::size_t children = (groups.size() - 1) * route.chunk_bytes <= bytes ? 1 : 2;
  for (std::size_t machine = 0; machine != groups.size(); ++machine) {
    const std::vector<std::size_t>& group = groups[machine];
    for (std::size_t place = 0; place != group.size(); ++place) {
      std::vector<std::size_t>& sources = route.stops[group[place]].sources;
      // If a machine's first target fails, its second takes over.
      for (std::size_t local = 0; local != std::min<std::size_t>(place, 2); ++local)
        sources.push_back(group[local]);
      for (std::size_t above = machine; above != 0 && sources.size() != kMostSources;) {
        above = (above - 1) / children;
        sources.push_back(groups[above].front());
      }
      if (!sources.empty()) ++route.stops[sources.front()].followers;
    }
  }
  return route;
}

}  // namespace tensorcall::agents::relay
