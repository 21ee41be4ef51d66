// Gives TCP connections their lanes: it dials those, and matches the ones that peers dial. Thread-safe.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "agents/auth/authenticator.h"
#include "transport/lanes/lane_path.h"

namespace tensorcall::agents {

class LaneBroker {
 public:
  LaneBroker(const std::shared_ptr<Authenticator>& authenticator, std::shared_ptr<Transport> tcp,
             Duration timeout);

  // Before any connection: a further place where this agent listens.
  void add_endpoint(Endpoint endpoint) { further_endpoints_.push_back(std::move(endpoint)); }
  // For the connection of a handshake over TCP.
  transport::BulkRoute route_for(const HandshakeResult& result);
  // For a handshake whose purpose is a lane.
  void admit(HandshakeResult result);

 private:
  // The peer's incarnation, and the hash of its Hello.
  using Key = std::pair<std::uint64_t, std::uint64_t>;

  const std::weak_ptr<Authenticator> authenticator_;
  const std::shared_ptr<Transport> tcp_;
  const Duration timeout_;
  const std::shared_ptr<transport::lanes::LaneThreads> threads_ =
      std::make_shared<transport::lanes::LaneThreads>();
  std::vector<Endpoint> further_endpoints_;

  std::mutex mutex_;
  std::map<Key, std::weak_ptr<transport::lanes::LaneSet>> accepted_;
};

}  // namespace tensorcall::agents
