// Who gets a relayed value from whom.
//
// The first target on each machine takes it from another machine, and the rest take it from that one. The
// machines form a chain, in which each sends the value once, and each adds the time of one chunk. Where those
// times would add up to more than a second transfer, they form a binary tree below the first.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace tensorcall::agents::relay {

struct Route {
  static constexpr std::uint64_t kFewestBytes = std::uint64_t{1} << 20;

  struct Stop {
    // Its index among the targets.
    std::size_t target = 0;
    // The indices of the earlier stops to take the value from, best first. The root comes after them.
    std::vector<std::size_t> sources;
    // How many have this one as their best source.
    std::uint32_t followers = 0;
  };

  // `machines` has a name for each target's, which is empty if the root is to send to it directly. There are
  // no stops if relaying gains nothing.
  static Route plan(std::span<const std::string> machines, std::uint64_t bytes);

  std::vector<Stop> stops;
  std::uint64_t chunk_bytes = 0;
};

}  // namespace tensorcall::agents::relay
