#include "cli/waits/wait_report.h"

#include <algorithm>
#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "cli/common/display.h"
#include "cli/waits/wait_graph.h"

namespace tensorcall::cli {
namespace {

// A chain that is no deadlock is shown once its start has waited for this many seconds.
constexpr double kLongWait = 1;

class WaitAnalysis {
 public:
  explicit WaitAnalysis(WaitGraph graph) : graph_(std::move(graph)) {
    find_stuck();
    find_deadlocks();
    find_chains();
  }

  Json deadlocks = Json::array();
  Json chains = Json::array();
  // Those in either.
  std::vector<const WaitNode*> shown;

 private:
  using Path = std::vector<std::string>;

  // What is left once all that could still go on has been taken away.
  void find_stuck() {
    for (const auto& [id, node] : graph_) {
      if (!node.edges.empty() && !node.has_way_out) stuck_.insert(id);
    }
    const auto leads_to_stuck = [&](const WaitNode::Edge& edge) { return stuck_.contains(edge.to); };
    const auto can_go_on = [&](const std::string& id) {
      const WaitNode& node = graph_.at(id);
      if (!node.needs_any) return std::ranges::none_of(node.edges, leads_to_stuck);
      const auto way_out = std::ranges::find_if_not(node.edges, leads_to_stuck);
      return way_out != node.edges.end() && ways_out_.emplace(id, &*way_out).second;
    };
    while (std::erase_if(stuck_, can_go_on) != 0) {
    }
  }

  // Null if it waits for nothing. That of a stuck node leads to another.
  const WaitNode::Edge* edge_of(const std::string& id) const {
    if (const auto way_out = ways_out_.find(id); way_out != ways_out_.end()) return way_out->second;
    const std::vector<WaitNode::Edge>& edges = graph_.at(id).edges;
    const auto alike = std::ranges::find_if(
        edges, [&](const WaitNode::Edge& edge) { return stuck_.contains(edge.to) == stuck_.contains(id); });
    return alike != edges.end() ? &*alike : nullptr;
  }

  // Until it ends, or comes to one of `ends` or to itself. The node at which it stops is its last.
  Path path_from(const std::string& start, const std::set<std::string>& ends) const {
    Path path = {start};
    for (std::set<std::string> seen; !ends.contains(path.back()) && seen.insert(path.back()).second;) {
      if (const WaitNode::Edge* edge = edge_of(path.back())) path.push_back(edge->to);
    }
    return path;
  }

  void find_deadlocks() {
    std::set<std::string> visited;
    for (const std::string& start : stuck_) {
      Path path = path_from(start, visited);
      const bool is_new = !visited.contains(path.back());
      visited.insert(path.begin(), path.end());
      if (!is_new) continue;
      Path cycle(std::ranges::find(path, path.back()), path.end() - 1);
      // It is told so that it ends with what closes it, such as a turn, and in the same way each time.
      const auto order = [&](const std::string& id) {
        return std::tuple(edge_of(id)->reason == "call", graph_.at(id).rank, graph_.at(id).name);
      };
      std::rotate(cycle.begin(), std::ranges::min_element(cycle, {}, order) + 1, cycle.end());
      deadlocks.push_back(steps_of(cycle));
      in_cycles_.insert(cycle.begin(), cycle.end());
    }
  }

  // Of all that end in one place, the first stands for the others.
  void find_chains() {
    std::set<std::string> visited = in_cycles_;
    std::map<std::string, std::size_t> by_end;
    for (const std::string& start : starts()) {
      if (visited.contains(start)) continue;
      const Path path = path_from(start, in_cycles_);
      visited.insert(path.begin(), path.end());
      const auto [known, is_new] = by_end.emplace(path.back(), chains.size());
      if (is_new) chains.push_back({{"steps", steps_of(path)}, {"others", 0}});
      if (!is_new) chains[known->second]["others"] = chains[known->second]["others"].get<int>() + 1;
    }
  }

  // First those that nothing waits for, and among them the threads. Then the oldest.
  Path starts() const {
    std::set<std::string> awaited;
    Path starts;
    for (const auto& [id, node] : graph_) {
      if (const WaitNode::Edge* edge = edge_of(id)) awaited.insert(edge->to);
      if (node.is_notable && node.seconds >= kLongWait) starts.push_back(id);
    }
    std::ranges::sort(starts, {}, [&](const std::string& id) {
      const WaitNode& node = graph_.at(id);
      return std::tuple(awaited.contains(id), node.kind != WaitNode::Kind::thread, -node.seconds);
    });
    return starts;
  }

  Json steps_of(const Path& path) {
    Json steps = Json::array();
    for (const std::string& id : path) {
      const WaitNode& node = *shown.emplace_back(&graph_.at(id));
      const WaitNode::Edge* edge = edge_of(id);
      const WaitNode::Edge wait = in_cycles_.contains(id) ? WaitNode::Edge{{}, "deadlock", "is in a deadlock"}
                                  : edge != nullptr       ? *edge
                                                          : WaitNode::Edge{{}, {}, node.text};
      steps.push_back({{"rank", node.rank},
                       {"name", node.name},
                       {"function", node.kind == WaitNode::Kind::call ? Json(node.function) : Json()},
                       {"seconds", node.seconds != 0 ? Json(node.seconds) : Json()},
                       {"waits_for", wait.reason.empty() ? Json() : Json(wait.reason)},
                       {"text", wait.text}});
    }
    return steps;
  }

  const WaitGraph graph_;
  std::set<std::string> stuck_;
  // For a node that needs any one edge: the first that was found to lead to an end.
  std::map<std::string, const WaitNode::Edge*> ways_out_;
  std::set<std::string> in_cycles_;
};

// Those of the nodes on that member, and that of its main thread.
void add_stacks(const Json& member, std::vector<const WaitNode*> nodes, Json& stacks) {
  const int rank = member.at("rank");
  const Json& python = member.at("waits").at("python");
  if (!python.is_array())
    return stacks.push_back(
        {{"rank", rank}, {"failure", python.is_null() ? "it is not a Python program" : python}});
  WaitNode main = {.rank = rank, .name = "main thread"};
  nodes.push_back(&main);
  std::map<std::string, const Json*> by_owner;
  for (const Json& each : python) {
    by_owner[each.at("owner")] = &each.at("frames");
    if (each.at("name") == "MainThread") main.owners = {each.at("owner")};
  }
  std::set<std::pair<std::string, std::string>> added;
  for (const WaitNode* node : nodes) {
    const auto owner =
        std::ranges::find_if(node->owners, [&](const auto& each) { return by_owner.contains(each); });
    if (node->rank == rank && owner != node->owners.end() && added.emplace(*owner, node->name).second)
      stacks.push_back({{"rank", rank}, {"name", node->name}, {"frames", *by_owner.at(*owner)}});
  }
}

std::string table_of_steps(const Json& steps) {
  std::vector<Row> rows;
  for (const Json& step : steps)
    rows.push_back({"  rank " + step["rank"].dump(), step["name"],
                    step["seconds"].is_null() ? "" : in_time(step["seconds"]), step["text"]});
  return table_of(rows);
}

// Without repeats, and cut short if there are many.
std::string listing_of(const std::vector<std::string>& all) {
  constexpr std::size_t kMostListed = 6;
  std::vector<std::string> listed;
  std::set<std::string> seen;
  for (const std::string& each : all) {
    if (seen.insert(each).second && listed.size() != kMostListed) listed.push_back(each);
  }
  if (seen.size() != listed.size()) listed.push_back(fmt::format("{} more", seen.size() - listed.size()));
  if (listed.size() == 1) return listed[0];
  return fmt::format("{} and {}", fmt::join(listed.begin(), listed.end() - 1, ", "), listed.back());
}

std::string place_of(const Json& step) {
  const std::string name = step.value("name", "");
  if (name.empty()) return "rank " + step["rank"].dump();
  return fmt::format("{}{} on rank {}", name.starts_with('\'') ? "" : "the ", name, step["rank"].dump());
}

// Those that are the same are printed once.
std::string text_of_stacks(const Json& stacks) {
  std::vector<std::pair<std::string, std::vector<std::string>>> groups;
  for (const Json& stack : stacks) {
    std::string body =
        stack.contains("failure") ? "  unknown, since " + printable(stack.value("failure", "")) + "\n" : "";
    for (const Json& frame : stack.value("frames", Json::array())) {
      body += fmt::format("  File \"{}\", line {}, in {}\n", printable(frame.value("file", "")),
                          frame.value("line", 0), printable(frame.value("function", "")));
      if (const std::string source = frame.at("source"); !source.empty())
        body += "    " + printable(source) + "\n";
    }
    if (body.empty()) body = "  only frames of tensorcall's own\n";
    auto same = std::ranges::find_if(groups, [&](const auto& group) { return group.first == body; });
    if (same == groups.end()) same = groups.insert(same, {body, {}});
    same->second.push_back(place_of(stack));
  }
  std::string text;
  for (const auto& [body, owners] : groups)
    text += fmt::format("\nStack of {}:\n{}", printable(listing_of(owners)), body);
  return text;
}

}  // namespace

bool has_waits(const Json& members) { return !wait_graph_of(members).empty(); }

Json wait_report(const Json& earlier, const Json& later, bool with_stacks) {
  const WaitAnalysis analysis(confirmed(wait_graph_of(later), wait_graph_of(earlier)));
  Json report = {{"deadlocks", analysis.deadlocks}, {"waiting", analysis.chains}};
  if (!with_stacks) return report;
  Json& stacks = report["stacks"] = Json::array();
  for (const Json& member : later) {
    if (member.contains("waits")) add_stacks(member, analysis.shown, stacks);
  }
  return report;
}

std::string wait_report_text(const Json& report, std::size_t most_chains) {
  std::string text;
  for (const Json& steps : report.at("deadlocks"))
    text +=
        "\nDeadlock: each of these waits for the next, and the last for the first.\n" + table_of_steps(steps);
  const Json& chains = report.at("waiting");
  for (std::size_t i = 0; i != std::min(chains.size(), most_chains); ++i) {
    const int others = chains[i].at("others");
    text += fmt::format("\nWaiting{}:\n{}",
                        others == 0 ? "" : fmt::format(", with {} more behind the last line", others),
                        table_of_steps(chains[i].at("steps")));
  }
  if (chains.size() > most_chains)
    text += fmt::format("\n{} more chains wait, which `tensorcall top --once` shows.\n",
                        chains.size() - most_chains);
  return text + text_of_stacks(report.value("stacks", Json::array()));
}

std::string describe_deadlock(const Json& steps) {
  std::vector<std::string> places;
  for (const Json& step : steps) places.push_back(place_of(step));
  return "there is a deadlock of " + listing_of(places);
}

std::string remedy_for_deadlock(const Json& steps) {
  // The more particular causes come first.
  static constexpr std::pair<const char*, const char*> kRemedies[] = {
      {"lock", "Release the lock before the call, or do not take it in the handler."},
      {"event_loop", "In a coroutine, await call_async instead of making a blocking call."},
      {"collective",
       "Have every rank finish its calls before the collective, and enter collectives in one order."},
      {"turn",
       "A serial function or an actor's method keeps its turn while it waits. Make one of these calls with "
       "send, "
       "or after the handler has returned, or serve its function without a turn."}};
  for (const auto& [reason, remedy] : kRemedies) {
    const auto has_reason = [reason = reason](const Json& step) { return step["waits_for"] == reason; };
    if (std::any_of(steps.begin(), steps.end(), has_reason)) return remedy;
  }
  return "Change one of these so that it does not wait for the next.";
}

}  // namespace tensorcall::cli
