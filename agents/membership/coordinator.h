// The coordinator's role in the membership protocol. Every member holds the control links of those who follow
// it. While it is the most senior member, it decides who is in the group and tells them. Otherwise it lets
// them wait, since it may be about to take over. For the membership's thread.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "agents/membership/roster_tree.h"

namespace tensorcall::agents {

class Coordinator {
 public:
  struct Follower {
    MemberInfo member;
    // It has called shutdown.
    bool arrived = false;
    std::int64_t resume_number = 0;
    core::Time joined_at;
  };

  explicit Coordinator(const MembershipContext& context) noexcept : context_(context), tree_(context) {}

  // Once the roster lists this member.
  void begin() { tree_.begin(); }

  bool is_in_charge() const noexcept { return is_in_charge_; }
  // While in charge, it admits and announces.
  void step(bool is_in_charge);
  core::Time next_step() const noexcept;
  // Gives those who have resumed their place in the roster, or refuses them.
  void admit_waiting();
  // Brings the rosters of those who have been admitted up to date, and sends the others what has changed.
  void announce();
  // The same, unless a large group has just had an update. A later step then does it.
  void announce_when_due();
  // Of the last update.
  std::int64_t roster_version() const noexcept { return tree_.version(); }

  // While in charge and after a step, all of these are members.
  const std::map<LinkPtr, Follower>& followers() const noexcept { return followers_; }
  // Null if that member does not follow.
  LinkPtr link_to(int rank) const;
  // The members that should follow, and do not.
  const std::vector<const MemberInfo*>& missing();
  // Changes with the followers, and with the roster.
  std::uint64_t generation() const noexcept { return generation_ + context_.roster.version(); }

  // For one that has the roster already.
  void add_founding_follower(const LinkPtr& link, const MemberInfo& member);
  // Makes an entry the roster's, and tells the followers at the next step.
  void decide(const MemberInfo& info);
  // The other members that are present and have its name or its rank.
  std::vector<MemberInfo> rivals_of(const MemberInfo& member) const;

  void on_resume(const LinkPtr& link, const wire::Resume& resume);
  void on_relay_failed(const LinkPtr& link, std::int64_t version) { tree_.on_relay_failed(link, version); }
  void on_arrived(const LinkPtr& link);
  void on_leave(const LinkPtr& link);
  void on_closed(const LinkPtr& link);

 private:
  bool admit(const LinkPtr& link, const Follower& follower);
  void learn(const std::vector<wire::Member>& known);

  const MembershipContext& context_;
  bool is_in_charge_ = false;
  std::map<LinkPtr, Follower> followers_;
  // The followers that have yet to be admitted, and those that have yet to be answered.
  std::map<LinkPtr, wire::Resume> waiting_;
  std::map<LinkPtr, wire::Resume> admitted_;
  // Of those who have been admitted.
  std::map<int, LinkPtr> by_rank_;
  std::set<int> changed_;
  RosterTree tree_;
  core::Time next_update_;
  std::uint64_t generation_ = 0;
  std::vector<const MemberInfo*> missing_;
  std::optional<std::uint64_t> missing_as_of_;
};

}  // namespace tensorcall::agents
