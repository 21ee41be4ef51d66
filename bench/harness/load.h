// Calls per second. Client processes make 8-byte echoes without end, and the measuring process counts them.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <string>

#include "bench/harness/harness.h"

namespace tensorcall::bench {

struct Load {
  const char* section;
  int clients;
  // For each client.
  int in_flight;
};

inline constexpr Load kPipelined = {"pipelined", 1, 64};
inline constexpr Load kCrowd = {"crowd", 16, 1};

using Stamp = std::array<std::byte, 8>;

// What one client asks, and its count of right answers. One thread at a time may use it.
class Meter {
 public:
  explicit Meter(std::atomic<std::uint64_t>& answered) : answered_(answered) {}

  void ask(ByteSpan request) { fill_pattern(request, 2 * asked_++); }
  // In the order of the requests. Throws std::runtime_error for a wrong reply.
  void check(ConstByteSpan reply);

 private:
  std::uint64_t asked_ = 0;
  std::atomic<std::uint64_t>& answered_;
};

// Calls the server at that address until the process is killed. Clients count from 0.
using Drive = std::function<void(const std::string& address, int client, Meter&)>;

// `contender` is TRANSPORT/CONTENDER.
Scenario under(const Load& load, const std::string& contender, std::function<void(std::size_t)> serve,
               Drive drive);

}  // namespace tensorcall::bench
