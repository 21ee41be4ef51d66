// How the other ranks learn where rank 0 waits: from MASTER_ADDR and MASTER_PORT, or from what rank 0
// publishes in a store. For the thread that is in `join`.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "agents/auth/listen_ports.h"

namespace tensorcall::agents {

struct Location {
  // IP addresses, best first. Rank 0 may be at any of them, on any of the ports.
  std::vector<std::string> hosts;
  Ports ports;
  // New each time that rank 0 publishes, and part of the group id. So a stale location never leads into a
  // group that has since taken the same port. Empty without a store.
  std::string nonce;
};

class RootAddress {
 public:
  virtual ~RootAddress() = default;

  // The latest that is known, which may be stale, or have no hosts. It does not wait.
  virtual Location poll() = 0;
  // Finishes "rank 0 was not found", given what the best guess answered, if there was one.
  virtual std::string describe_failure(const std::string& refusal) const = 0;
};

std::unique_ptr<RootAddress> find_root_address(const Options& options);

// For rank 0, if it meets the others through a store. The location has one port.
void publish(const Options& options, const Location& location);

}  // namespace tensorcall::agents
