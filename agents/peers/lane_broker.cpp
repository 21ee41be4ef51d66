#include "agents/peers/lane_broker.h"

namespace tensorcall::agents {

using transport::lanes::LaneSet;

LaneBroker::LaneBroker(const std::shared_ptr<Authenticator>& authenticator, std::shared_ptr<Transport> tcp,
                       Duration timeout)
    : authenticator_(authenticator), tcp_(std::move(tcp)), timeout_(timeout) {}

transport::BulkRoute LaneBroker::route_for(const HandshakeResult& result) {
  LaneSet::Config config{threads_, leaves_this_machine(*result.connection), timeout_};
  if (result.dialled) {
    config.dialled = *result.dialled;
    config.dial = [weak = authenticator_, tcp = tcp_, peer = result.incarnation,
                   tag = result.peer_limits.own_tag](const Endpoint& where,
                                                     const LaneSet::OnDialled& on_dialled) {
      const auto on_handshake = [on_dialled](HandshakeResult lane) {
        on_dialled(std::move(lane.connection));
      };
      if (const auto authenticator = weak.lock())
        authenticator->connect(*tcp, where, Purpose::lane, on_handshake, peer, tag);
    };
  } else {
    config.further_endpoints = further_endpoints_;
  }
  const auto lanes = std::make_shared<LaneSet>(std::move(config));
  if (const std::lock_guard lock(mutex_); !result.dialled) {
    std::erase_if(accepted_, [](const auto& each) { return each.second.expired(); });
    accepted_[{result.incarnation, result.peer_limits.peer_tag}] = lanes;
  }
  return lane_route(lanes);
}

void LaneBroker::admit(HandshakeResult result) {
  std::unique_lock lock(mutex_);
  const auto found = accepted_.find({result.incarnation, result.lane_of});
  const auto lanes = found != accepted_.end() ? found->second.lock() : nullptr;
  lock.unlock();
  if (lanes) lanes->admit(std::move(result.connection));
}

}  // namespace tensorcall::agents
