// What an agent has counted, from its start. These are snapshots. See docs/observing.md.
#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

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

// Calls that the agent has made, or those that it has served.
struct CallStats {
  // The latency of successful calls. Percentiles are accurate to 7%, and quick calls are sampled.
  struct Latency {
    std::chrono::nanoseconds p50{}, p90{}, p99{}, max{};
  };

  struct Direction {
    // The encoded arguments or results.
    std::uint64_t payload_bytes = 0;
    // With the headers that they take over TCP.
    std::uint64_t wire_bytes = 0;
    // Indexed by Mode.
    std::array<std::uint64_t, 3> messages_by_mode{};

    std::uint64_t messages(Mode mode) const { return messages_by_mode.at(static_cast<std::size_t>(mode)); }
  };

  std::uint64_t calls = 0;
  std::uint64_t errors = 0;
  std::uint64_t in_flight = 0;
  // The age of the oldest call in flight.
  std::chrono::nanoseconds oldest{};
  Latency latency;
  Direction sent;
  Direction received;
};

// The calls of one function that the agent has made and served.
struct FunctionStats {
  CallStats made;
  CallStats served;
  // The transports over which those calls have travelled.
  std::vector<std::string> transports;
};

// What the agent has exchanged with one peer.
struct PeerStats {
  struct Direction {
    // Everything that the transport moved, framing included.
    std::uint64_t wire_bytes = 0;
    // Requests and results, indexed by Mode.
    std::array<std::uint64_t, 3> messages_by_mode{};
    // Indexed by CudaPath.
    std::array<std::uint64_t, 5> cuda_tensors_by_path{};
    // The encoded arguments and results.
    std::uint64_t payload_bytes = 0;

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
  // What carries bulk data to and from the peer at present: further TCP connections, or UCX's transports and
  // devices.
  std::vector<std::string> lanes;
  Direction sent;
  Direction received;
  // One-way sends that failed, here or on the peer, or were not confirmed before the peer was lost.
  std::uint64_t failed_sends = 0;

  CallStats made;
  CallStats served;
  std::map<std::string, FunctionStats> functions;
  // These count the calls that are waiting here for a connection or for the peer's credit.
  std::uint64_t backlog_calls = 0;
  std::uint64_t backlog_bytes = 0;
};

// The statistics of a whole agent.
struct AgentStats {
  // The peers that the agent has called or been called by, by rank.
  std::map<int, PeerStats> peers;
  std::map<std::string, FunctionStats> functions;
  // These count handlers and continuations. A waiting one is blocked in the library, as in a nested call.
  std::uint64_t queued_handlers = 0;
  std::uint64_t running_handlers = 0;
  std::uint64_t waiting_handlers = 0;
  // The number of values that this agent owns and references keep alive.
  std::uint64_t kept_values = 0;
  // The host memory of received tensors that are still alive, and of copies that wait to be sent. Those under
  // 16 KiB come from the C++ heap, and are not counted.
  std::uint64_t held_bytes = 0;
  // Memory that is kept for the next tensors to arrive in.
  std::uint64_t host_pool_bytes = 0;
  // Both count memory that this agent has allocated, in use or not.
  std::uint64_t shared_pool_bytes = 0;
  std::uint64_t cuda_pool_bytes = 0;
};

}  // namespace tensorcall
