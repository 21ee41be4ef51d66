// What an agent has exchanged with one peer.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>

#include <tensorcall/mode.h>

namespace tensorcall {

// How a CUDA tensor travelled.
enum class CudaPath : std::uint8_t {
  ipc,           // copied from device to device, between processes
  given,         // by `give`, with no copy
  shared,        // by `share`, with no copy
  same_process,  // copied from device to device, within a process
  host,          // in chunks through host memory
};

struct PeerStats {
  struct Direction {
    // Everything that the transport moved, framing included.
    std::uint64_t wire_bytes = 0;
    // Requests and results, indexed by Mode.
    std::array<std::uint64_t, 3> messages_by_mode{};
    // Indexed by CudaPath.
    std::array<std::uint64_t, 5> cuda_tensors_by_path{};

    std::uint64_t messages(Mode mode) const { return messages_by_mode.at(static_cast<std::size_t>(mode)); }
    std::uint64_t cuda_tensors(CudaPath path) const {
      return cuda_tensors_by_path.at(static_cast<std::size_t>(path));
    }
  };

  // The transport that calls to the peer use: "self" for this agent, and empty before the first connection.
  std::string transport;
  // Why each better transport was not used, by name. "cuda_ipc" is here once a CUDA tensor has gone without
  // it.
  std::map<std::string, std::string> refusals;
  Direction sent;
  Direction received;
  // One-way sends that failed, here or on the peer, or were not confirmed before the peer was lost.
  std::uint64_t failed_sends = 0;
};

}  // namespace tensorcall
