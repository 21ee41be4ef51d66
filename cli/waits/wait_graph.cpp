#include "cli/waits/wait_graph.h"

#include <algorithm>

#include <fmt/format.h>

namespace tensorcall::cli {
namespace {

std::string text_at(const Json& object, const char* key) { return object.at(key).get<std::string>(); }
bool has_text(const Json& object, const char* key) { return !text_at(object, key).empty(); }
std::string id_of_call(const std::string& key) { return "call/" + key; }

std::string what_it_does(const Json& call, const Json& waits) {
  static const std::map<std::string, std::string> kByState = {
      {"queued", "has not started"},
      {"in_line", "is queued behind earlier calls"},
      {"turn", "waits for its turn"},
      {"reference", "waits for the value of a reference"},
      {"batch", "waits for its batch to start"},
      {"collective", "is in a collective"},
      {"consumer", "waits for its items to be taken"}};
  if (const auto known = kByState.find(text_at(call, "state")); known != kByState.end()) return known->second;
  if (!has_text(call, "thread") && !has_text(call, "loop"))
    return "has returned, and has not been answered yet";
  const Json& python = waits.at("python");
  return fmt::format("is running{}{}", has_text(call, "thread") ? "" : " as a coroutine",
                     python.is_string() ? ", and " + python.get<std::string>() : "");
}

// Members are named by rank, and give what agents/monitoring/status_waits.cpp writes.
class GraphBuilder {
 public:
  explicit GraphBuilder(const Json& members) {
    for (const Json& member : members) {
      if (member.contains("waits")) members_[member.at("rank")] = &member;
    }
    for (const auto step :
         {&GraphBuilder::add_calls, &GraphBuilder::add_waits_for_calls, &GraphBuilder::add_waits_for_locks,
          &GraphBuilder::add_waits_in_collectives, &GraphBuilder::add_waits_for_loops}) {
      for (const auto& [rank, member] : members_) (this->*step)(rank, member->at("waits"));
    }
  }

  WaitGraph take() { return std::move(graph_); }

 private:
  const Json& waits_of(int rank) const { return members_.at(rank)->at("waits"); }

  void add_calls(int rank, const Json& waits) {
    for (const Json& call : waits.at("served")) {
      const std::string id = id_of_call(call.at("key"));
      graph_[id] = {.kind = WaitNode::Kind::call,
                    .rank = rank,
                    .function = call.at("function"),
                    .name = "'" + text_at(call, "function") + "'",
                    .seconds = call.at("seconds"),
                    .text = what_it_does(call, waits),
                    .is_notable = call.at("state") != "consumer",
                    .owners = {call.at("key"), call.at("thread"), call.at("loop")}};
      if (has_text(call, "thread")) threads_[{rank, call.at("thread")}] = id;
      // A coroutine that makes a blocking call keeps its loop's thread.
      for (const std::size_t index : call.at("calls")) {
        if (has_text(call, "loop") && waits.at("made").at(index).at("thread") == call.at("loop"))
          threads_[{rank, call.at("loop")}] = id;
      }
    }
  }

  void add_waits_for_calls(int rank, const Json& waits) {
    for (const Json& call : waits.at("served")) {
      WaitNode& node = graph_.at(id_of_call(call.at("key")));
      for (const std::size_t index : call.at("calls")) wait_for_call(node, waits.at("made").at(index));
      for (const Json& key : call.at("blockers")) wait_for_blocker(node, call.at("state"), id_of_call(key));
      if (call.at("state") == "queued" && waits.at("exhausted_places") != 0)
        node.edges.push_back({places_of(rank), "place", "waits for a place among the running handlers"});
    }
    for (const Json& call : waits.at("made")) {
      if (!has_text(call, "thread")) continue;
      WaitNode& node = graph_.at(thread_of(rank, call.at("thread")));
      if (node.kind == WaitNode::Kind::thread) wait_for_call(node, call);
    }
  }

  void wait_for_call(WaitNode& node, const Json& call) {
    const std::string served = id_of_call(call.at("key"));
    add_wait(node, call.at("seconds"),
             {graph_.contains(served) ? served : unseen_call(node.rank, call), "call",
              fmt::format("waits for its call of '{}' on rank {}", text_at(call, "function"),
                          call.at("peer").dump())});
  }

  void wait_for_blocker(WaitNode& node, const std::string& state, const std::string& id) {
    if (!graph_.contains(id)) return;
    const std::string& name = graph_.at(id).name;
    if (state == "turn") {
      node.edges.push_back({id, "turn", fmt::format("waits for the turn that {} holds", name)});
    } else if (state == "in_line") {
      node.edges.push_back({id, "order", fmt::format("is queued behind its caller's earlier {}", name)});
    } else if (state == "reference") {
      node.edges.push_back({id, "reference", fmt::format("waits for the value that {} is to make", name)});
    } else if (state == "batch") {
      node.edges.push_back({id, "batch", fmt::format("waits for a batch of {}", name)});
    }
  }

  void add_waits_for_locks(int rank, const Json& waits) {
    if (!waits.at("python").is_array()) return;
    const auto id_of = [&](const std::string& owner) {
      return graph_.contains(id_of_call(owner)) ? id_of_call(owner) : thread_of(rank, owner);
    };
    for (const Json& stack : waits.at("python")) {
      if (!stack.contains("holder")) continue;
      const std::string holder = id_of(stack.at("holder"));
      const WaitNode& holding = graph_.at(holder);
      graph_.at(id_of(stack.at("owner")))
          .edges.push_back({holder, "lock",
                            fmt::format("waits for the lock `{}`, which {}{} holds", text_at(stack, "lock"),
                                        holding.kind == WaitNode::Kind::thread ? "the " : "", holding.name)});
    }
  }

  // Only a root knows who is missing from a broadcast, so the others wait for the root.
  void add_waits_in_collectives(int rank, const Json& waits) {
    for (const Json& own : waits.at("collectives")) {
      if (!own.contains("what")) continue;
      WaitNode& node = graph_.at(thread_of(rank, own.at("thread")));
      const bool has_root = !own.at("root").is_null();
      for (const int other : has_root ? Json::array({own.at("root")}) : own.at("missing")) {
        const Json* theirs = collective_on(other, own.at("id"));
        const bool has_come = theirs != nullptr && theirs->contains("what");
        // Their message is on its way.
        if (has_root ? theirs == nullptr && members_.contains(other) : has_come) continue;
        add_wait(node, own.at("seconds"),
                 {has_come ? thread_of(other, theirs->at("thread")) : absence_of(other, own), "collective",
                  fmt::format("waits in {} for rank {}", text_at(own, "what"), other)});
      }
    }
  }

  void add_waits_for_loops(int rank, const Json& waits) {
    for (const Json& call : waits.at("served")) {
      const std::string id = id_of_call(call.at("key"));
      const auto loop = threads_.find({rank, call.at("loop")});
      if (loop == threads_.end() || loop->second == id || graph_.at(loop->second).edges.empty()) continue;
      const WaitNode& blocker = graph_.at(loop->second);
      graph_.at(id).edges.push_back(
          {loop->second, "event_loop",
           blocker.kind == WaitNode::Kind::call
               ? fmt::format("waits for the event loop, which {} blocks", blocker.name)
               : "waits for the event loop, whose thread is blocked"});
    }
  }

  static void add_wait(WaitNode& node, double seconds, WaitNode::Edge edge) {
    node.edges.push_back(std::move(edge));
    if (node.kind != WaitNode::Kind::thread) return;
    node.seconds = std::max(node.seconds, seconds);
    node.is_notable = true;
  }

  const Json* collective_on(int rank, const Json& id) const {
    if (!members_.contains(rank)) return nullptr;
    for (const Json& each : waits_of(rank).at("collectives")) {
      if (each.at("id") == id) return &each;
    }
    return nullptr;
  }

  // The rest return a node's id, and make the node if need be.

  // That of its handler, if it runs one.
  std::string thread_of(int rank, const std::string& thread) {
    std::string& id = threads_[{rank, thread}];
    if (!id.empty()) return id;
    const Json& waits = waits_of(rank);
    const bool is_main = waits.at("main_thread") == thread;
    std::string name = is_main ? "main thread" : "thread";
    for (const Json& stack : waits.at("python")) {
      if (!is_main && stack.is_object() && stack.at("owner") == thread && has_text(stack, "name"))
        name = fmt::format("thread '{}'", text_at(stack, "name"));
    }
    id = fmt::format("thread/{}/{}", rank, thread);
    graph_[id] = {.kind = WaitNode::Kind::thread,
                  .rank = rank,
                  .name = name,
                  .text = is_main && members_.at(rank)->at("in_shutdown") == true
                              ? "is in shutdown"
                              : "is busy, or waits for something other than a call",
                  .owners = {thread}};
    return id;
  }

  // One that its peer has not listed. A call without credit can go once any earlier one has ended.
  std::string unseen_call(int caller, const Json& call) {
    const int peer = call.at("peer");
    const bool is_sent = has_text(call, "key");
    std::string id =
        fmt::format("unseen/{}/{}/{}", caller, peer, call.at(is_sent ? "key" : "sequence").dump());
    WaitNode& node =
        graph_[id] = {.kind = WaitNode::Kind::call,
                      .rank = peer,
                      .function = call.at("function"),
                      .name = "'" + text_at(call, "function") + "'",
                      .seconds = call.at("seconds"),
                      .text = is_sent ? "is on its way, or far back in a queue" : "has not been sent"};
    if (!members_.contains(peer)) {
      node.text = "is on a member that does not report";
    } else if (!is_sent) {
      node.edges.push_back({credit_of(peer, caller), "credit", "has not been sent, and waits for credit"});
    }
    return id;
  }

  // `fits` chooses the calls on that rank of which any one would do. `text` takes the name of one.
  template <class Fits>
  std::string any_call(const std::string& id, WaitNode node, const std::string& reason,
                       const std::string& text, Fits fits) {
    if (graph_.contains(id)) return id;
    node.needs_any = true;
    node.has_way_out = waits_of(node.rank).at("has_all_handlers") == false;
    for (const Json& call : waits_of(node.rank).at("served")) {
      const std::string other = id_of_call(call.at("key"));
      if (fits(call)) node.edges.push_back({other, reason, text + graph_.at(other).name});
    }
    graph_[id] = std::move(node);
    return id;
  }

  std::string credit_of(int rank, int caller) {
    return any_call(fmt::format("credit/{}/{}", rank, caller),
                    {.rank = rank, .name = "credit", .text = "comes once there is a connection"}, "credit",
                    "is held by earlier calls, such as ",
                    [&](const Json& call) { return call.at("caller") == caller; });
  }

  // Continuations take places too, and are not listed.
  std::string places_of(int rank) {
    const std::size_t places = waits_of(rank).at("exhausted_places");
    const std::string taken = fmt::format("are all taken (max_running_handlers is {})", places);
    std::string id = any_call(fmt::format("places/{}", rank), {.rank = rank, .name = "places", .text = taken},
                              "place", taken + ", as by ", [](const Json& call) {
                                return call.at("state") == "running" && call.at("calls").empty();
                              });
    WaitNode& node = graph_.at(id);
    node.has_way_out = node.has_way_out || node.edges.size() < places;
    return id;
  }

  // Its main thread may yet come, and so may any handler that runs there or is still to start.
  std::string absence_of(int rank, const Json& collective) {
    std::string id = fmt::format("absence/{}/{}", rank, text_at(collective, "id"));
    WaitNode node = {
        .rank = rank, .name = text_at(collective, "what"), .text = "is on a member that does not report"};
    if (!members_.contains(rank)) graph_[id] = node;
    if (graph_.contains(id)) return id;
    node.text = "has not been reached";
    node.edges.push_back({thread_of(rank, waits_of(rank).at("main_thread")), "collective",
                          "has not been reached by the main thread"});
    return any_call(id, std::move(node), "collective", "has not been reached by ", [](const Json& call) {
      return call.at("state") != "consumer" && (call.at("state") != "deferred" || has_text(call, "loop"));
    });
  }

  std::map<int, const Json*> members_;
  // By rank and thread.
  std::map<std::pair<int, std::string>, std::string> threads_;
  WaitGraph graph_;
};

}  // namespace

WaitGraph wait_graph_of(const Json& members) { return GraphBuilder(members).take(); }

WaitGraph confirmed(WaitGraph later, const WaitGraph& earlier) {
  std::erase_if(later, [&](const auto& each) { return !earlier.contains(each.first); });
  for (auto& [id, node] : later) {
    const WaitNode& before = earlier.at(id);
    const auto is_new = [&](const WaitNode::Edge& edge) {
      return std::ranges::none_of(before.edges, [&](const WaitNode::Edge& old) {
        return old.to == edge.to && old.reason == edge.reason;
      });
    };
    const bool has_changed = std::erase_if(node.edges, is_new) != 0;
    node.has_way_out = node.needs_any && (node.has_way_out || before.has_way_out || has_changed);
    if (node.kind == WaitNode::Kind::thread && node.edges.empty()) node.is_notable = false;
  }
  return later;
}

}  // namespace tensorcall::cli
