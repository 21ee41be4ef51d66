// Calls per second. Client processes make 8-byte echoes without end, and the measuring process counts them.
#pragma once

#include <functional>
#include <string>

#include "bench/harness/harness.h"
#include "bench/harness/shared.h"
#include "cli/bench/work.h"

namespace tensorcall::bench {

struct Load {
  const char* section;
  int clients;
  // For each client.
  int in_flight;
  Work work;
};

inline constexpr Load kPipelined = {"pipelined", 1, 64};
inline constexpr Load kCrowd = {"crowd", 16, 1};
inline constexpr Load kSleeping = {"sleeping", 8, 1, {.sleep = Seconds(50e-6)}};
inline constexpr Load kComputing = {"computing", 2, 1, {.compute = Seconds(200e-6)}};

// A server's account of its handlers' work, which the measuring process reads while the server runs.
class PublishedAccount {
 public:
  WorkAccount& get() const { return *account_; }
  // The server of a load with work calls this in place of `announce`.
  void announce_with(const std::string& address) const { announce(address + " " + account_.path()); }

 private:
  Shared<WorkAccount> account_;
};

// Calls the server at that address until the process is killed. Clients count from 0.
using Drive = std::function<void(const std::string& address, int client, Meter&)>;

// `contender` is TRANSPORT/CONTENDER.
Scenario under(const Load& load, const std::string& contender, std::function<void(std::size_t)> serve,
               Drive drive);

}  // namespace tensorcall::bench
