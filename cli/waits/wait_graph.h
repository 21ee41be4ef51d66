// Who waits for whom in a group, as one look at its members has shown it.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "cli/common/json.h"

namespace tensorcall::cli {

// A call, a thread, or something that they need, such as a rank that is to come to a barrier.
struct WaitNode {
  enum class Kind { call, thread, other };
  struct Edge {
    std::string to;
    // One word for programs, and the end of a sentence for people.
    std::string reason;
    std::string text;
  };

  Kind kind = Kind::other;
  int rank = 0;
  // Empty unless it is a call.
  std::string function;
  // Such as "'add'" or "main thread".
  std::string name;
  double seconds = 0;
  // What it does if it has no edge.
  std::string text;
  std::vector<Edge> edges;
  // Any one of its edges would let it go on. Otherwise it needs them all.
  bool needs_any = false;
  // Something that is not among its edges would do too.
  bool has_way_out = false;
  // It is worth showing even if nothing waits for it.
  bool is_notable = false;
  // The owners of the Python stacks that may be its own, best first.
  std::vector<std::string> owners;
};

// By ids, which stay the same from look to look.
using WaitGraph = std::map<std::string, WaitNode>;

// Of `Observer::look`.
WaitGraph wait_graph_of(const Json& members);

// Members answer at different moments, so one look may show a cycle that never was. This keeps what both have
// seen. That held everywhere at once, between them.
WaitGraph confirmed(WaitGraph later, const WaitGraph& earlier);

}  // namespace tensorcall::cli
