// How the coordinator gets each change of the roster to its followers. It sends the change to every one of
// them, except in a large elastic group, where the roster changes all the time. There it sends to a few, and
// gives each of the others a relay: an older follower, which passes on what it gets. The coordinator itself
// serves those for whom no relay has room, and those whose relay fails. For the membership's thread.
#pragma once

#include <map>
#include <optional>
#include <set>

#include <tensorcall/detail/backoff.h>

#include "agents/membership/context.h"
#include "agents/membership/roster_log.h"

namespace tensorcall::agents {

class RosterTree {
 public:
  explicit RosterTree(const MembershipContext& context) noexcept : context_(context), log_(context.roster) {}

  // Once the roster lists this member, and before all else.
  void begin();

  // As followers know it, so 0 in a fixed group.
  std::int64_t version() const noexcept { return log_.coordinator() != 0 ? log_.version() : 0; }
  // How long to gather changes after an update, each of which costs the group a message for every member.
  Duration pause() const noexcept;

  // An update begins with `record` and ends with `send_update`. Followers are added in between.
  void record(const std::set<int>& changed);
  // For a follower that has the roster as it was before the update.
  void add(const LinkPtr& link, const MemberInfo& member);
  // These also send the roster: all of it, all of it through a relay if one is to be had, and those entries.
  void add_with_whole(const LinkPtr& link, const MemberInfo& member);
  void add_newcomer(const LinkPtr& link, const MemberInfo& member);
  void add_with_entries(const LinkPtr& link, const MemberInfo& member, const std::set<int>& ranks);
  void send_update();

  void remove(const LinkPtr& link);
  // The follower has given its relay up, and has that version.
  void on_relay_failed(const LinkPtr& link, std::int64_t version);

  void step();
  core::Time next_step() const noexcept { return check_ ? check_->at : core::kNever; }

 private:
  // Counts the followers in the order of their admission. A relay is older than those it serves, so there are
  // no cycles.
  using Place = std::int64_t;

  struct Node {
    LinkPtr link;
    int rank = 0;
    bool can_be_dialled = false;
    // What the coordinator has sent it, or what it was first to get from its relay.
    std::int64_t version = 0;
    std::optional<Place> relay;
    // With those whom it has failed, so that a bad relay can fail only a few.
    int served = 0;
    core::Time next_try_at_a_relay;
    detail::Backoff backoff{std::chrono::seconds(30), std::chrono::hours(1)};
  };

  // A relay may be frozen, so its followers are told what they should have got.
  struct Check {
    core::Time at;
    std::int64_t version = 0;
  };

  bool uses_relays() const noexcept;
  Place insert(const LinkPtr& link, const MemberInfo& member, std::int64_t version);
  bool give_relay(Place place);
  void catch_up(Node& node);
  void schedule_check();

  const MembershipContext& context_;
  RosterLog log_;
  std::int64_t version_before_update_ = 0;
  std::map<std::set<int>, std::string> encoded_entries_;

  Place next_place_ = 0;
  std::map<Place, Node> nodes_;
  std::map<LinkPtr, Place> places_;
  std::set<Place> without_relay_;
  std::set<Place> relays_with_room_;
  std::optional<Check> check_;
};

}  // namespace tensorcall::agents
