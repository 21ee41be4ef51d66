// What a gateway does for a client that has logged in. Calls go through the agent to itself, so they are
// served as any peer's are. Thread-safe.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include <tensorcall/gateway.h>

#include "gateway/values.h"

namespace tensorcall::gateway {

class Exports {
 public:
  struct Request {
    const std::string& name;
    const std::vector<idl::Value>& positional;
    const std::map<std::string, idl::Value>& keywords;
    double timeout;
    // Asked now and then. If so, the call is cancelled.
    std::function<bool()> is_abandoned;
  };

  Exports(ProcessGroupAgent& agent, const GatewayOptions& options);

  // These three throw GatewayError.
  void call(const Request& request, idl::Value& result);
  std::vector<std::string> served() const;
  // Without the figures of the connections.
  idl::Statistics statistics() const;

 private:
  struct Tally {
    std::atomic<std::int64_t> calls{0};
    std::atomic<std::int64_t> errors{0};
    mutable std::atomic<bool> was_missed{false};
  };

  bool is_served(const std::string& name) const;
  Future<> start(const std::string& name, const std::vector<Value>& arguments, double timeout) const;

  ProcessGroupAgent& agent_;
  const std::uint64_t most_bytes_;
  std::map<std::string, Tally> functions_;
};

}  // namespace tensorcall::gateway
