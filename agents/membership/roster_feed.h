// A follower's place in the tree that roster_tree.h describes. It takes numbered updates from one source at a
// time, which is the coordinator or a relay, so they cannot overtake each other. It also passes them on to
// those whose relay it is. For the membership's thread.
#pragma once

#include <map>
#include <memory>

#include "agents/membership/relay_link.h"
#include "agents/membership/roster_log.h"

namespace tensorcall::agents {

class RosterFeed {
 public:
  // `to_coordinator` is the follower's own, and changes only with a `reset`.
  RosterFeed(const MembershipContext& context, const LinkPtr& to_coordinator) noexcept
      : context_(context), to_coordinator_(to_coordinator), log_(context.roster) {}

  std::int64_t version() const noexcept { return log_.version(); }
  bool is_relay(const LinkPtr& link) const noexcept { return relay_ && relay_->link() == link; }

  // With the roster that the member has joined with, and the relay that it has come from, if any.
  void begin(const wire::RosterPosition& position, std::unique_ptr<RelayLink> relay);
  // Drops its relay and those whom it serves. It then waits for the coordinator's answer to a Resume.
  void reset();

  bool is_news(const wire::Roster& update) const noexcept;
  // For news, once the roster has it.
  void pass_on(const wire::Roster& update);

  // From the coordinator.
  void on_new_relay(const wire::FetchRoster& order);
  void on_due(std::int64_t version);
  // From a member whose relay this is.
  void on_wanted(const LinkPtr& link, const wire::RosterPosition& position);
  void on_closed(const LinkPtr& link, const std::string& reason);

 private:
  void serve(rpc::Link& link, wire::RosterPosition& wanted);
  void give_relay_up(const std::string& reason);

  const MembershipContext& context_;
  const LinkPtr& to_coordinator_;
  RosterLog log_;
  std::unique_ptr<RelayLink> relay_;
  // Each has `since`, and needs at least `version`.
  std::map<LinkPtr, wire::RosterPosition> served_;
};

}  // namespace tensorcall::agents
