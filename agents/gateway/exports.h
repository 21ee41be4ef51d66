// What a gateway does for a client that has logged in. Calls go through the agent to itself, so they are
// served as any peer's are. Thread-safe.
#pragma once

#include <atomic>
#include <map>
#include <string>
#include <vector>

#include <tensorcall/gateway.h>

#include "agents/gateway/values.h"

namespace tensorcall::agents::gateway {

class Exports {
 public:
  Exports(ProcessGroupAgent& agent, const GatewayOptions& options);

  // These three throw GatewayError.
  void call(const std::string& name, const std::vector<idl::Value>& arguments,
            const std::map<std::string, idl::Value>& keywords, double timeout, idl::Value& result);
  std::vector<std::string> served() const;
  // Without the figures of the connections.
  idl::Statistics statistics() const;

  // Calls that are waiting, and later ones, fail.
  void close() noexcept { is_closed_ = true; }

 private:
  struct Tally {
    std::atomic<std::int64_t> calls{0};
    std::atomic<std::int64_t> errors{0};
  };

  bool is_served(const std::string& name) const;
  Future<> start(const std::string& name, const std::vector<Value>& arguments, double timeout) const;
  Value finish(Future<> reply) const;

  ProcessGroupAgent& agent_;
  const std::uint64_t most_bytes_;
  std::map<std::string, Tally> functions_;
  std::atomic<bool> is_closed_{false};
};

}  // namespace tensorcall::agents::gateway
