// What an agent has exchanged with one peer.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>

#include <tensorcall/mode.h>

namespace tensorcall {

struct PeerStats {
  struct Direction {
    // Everything that the transport moved, framing included.
    std::uint64_t wire_bytes = 0;
    // Requests and results, indexed by Mode.
    std::array<std::uint64_t, 3> messages_by_mode{};

    std::uint64_t messages(Mode mode) const { return messages_by_mode.at(static_cast<std::size_t>(mode)); }
  };

  // The transport that calls to the peer use: "self" for this agent, and empty before the first connection.
  std::string transport;
  // Why each better transport was not used, by name.
  std::map<std::string, std::string> refusals;
  Direction sent;
  Direction received;
  // One-way sends that failed, here or on the peer, or were not confirmed before the peer was lost.
  std::uint64_t failed_sends = 0;
};

}  // namespace tensorcall
