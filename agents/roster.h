// Who is in the group, and where each of them listens.
#pragma once

#include <map>
#include <string>
#include <vector>

#include <tensorcall/transport.h>

namespace tensorcall::agents {

struct Member {
  std::string name;
  // By transport. An empty host means rank 0's.
  std::map<std::string, Endpoint> endpoints;
};

// Indexed by rank.
using Roster = std::vector<Member>;

}  // namespace tensorcall::agents
