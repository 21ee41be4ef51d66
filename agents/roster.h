// Who is in the group, and where each of them listens.
#pragma once

#include <map>
#include <string>
#include <vector>

#include <tensorcall/transport.h>

namespace tensorcall::agents {

struct Member {
  std::string name;
  // By transport. An empty host means rank 0's machine, for which each member has an address of its own.
  std::map<std::string, Endpoint> endpoints;
};

// Indexed by rank.
using Roster = std::vector<Member>;

inline void fill_empty_hosts(Member& member, const std::string& host) {
  for (auto& [transport, endpoint] : member.endpoints) {
    if (endpoint.host.empty()) endpoint.host = host;
  }
}

}  // namespace tensorcall::agents
