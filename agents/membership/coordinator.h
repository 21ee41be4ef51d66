// The coordinator's role in the membership protocol. Every member holds the control links of those who follow
// it. While it is the most senior member, it decides who is in the group and tells them. Otherwise it lets
// them wait, since it may be about to take over. For the membership's thread.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "agents/membership/context.h"

namespace tensorcall::agents {

class Coordinator {
 public:
  struct Follower {
    MemberInfo member;
    // It has called shutdown.
    bool arrived = false;
    // Until it has been admitted and sent the roster.
    std::optional<wire::Resume> resume;
    std::int64_t resume_number = 0;
    core::Time joined_at;
  };

  explicit Coordinator(const MembershipContext& context) noexcept : context_(context) {}

  bool is_in_charge() const noexcept { return is_in_charge_; }
  // Admits those who wait, and sends what has changed.
  void step(bool is_in_charge);

  // While in charge and after a step, all of these are members.
  const std::map<LinkPtr, Follower>& followers() const noexcept { return followers_; }
  // Null if that member does not follow.
  LinkPtr link_to(int rank) const;
  // The members that should follow, and do not.
  std::vector<const MemberInfo*> missing() const;
  // Changes with the followers, and with the roster.
  std::uint64_t generation() const noexcept { return generation_; }

  // For one that has the roster already.
  void add_founding_follower(const LinkPtr& link, const MemberInfo& member);
  // Makes an entry the roster's, and tells the followers at the next step.
  void decide(const MemberInfo& info);
  // The other members that are present and have its name or its rank.
  std::vector<MemberInfo> rivals_of(const MemberInfo& member) const;

  void on_resume(const LinkPtr& link, const wire::Resume& resume);
  void on_arrived(const LinkPtr& link);
  void on_leave(const LinkPtr& link);
  void on_closed(const LinkPtr& link);

 private:
  bool admit(const LinkPtr& link, Follower& follower);
  void learn(const std::vector<wire::Member>& known);

  const MembershipContext& context_;
  bool is_in_charge_ = false;
  std::map<LinkPtr, Follower> followers_;
  // Of those who have been admitted.
  std::map<int, LinkPtr> by_rank_;
  std::set<int> changed_;
  std::uint64_t generation_ = 0;
};

}  // namespace tensorcall::agents
