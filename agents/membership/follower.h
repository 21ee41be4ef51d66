// The follower's role in the membership protocol: it keeps a control link to the most senior member that it
// can reach, and copies the roster from there. For the membership's thread.
#pragma once

#include <memory>
#include <set>
#include <vector>

#include "agents/membership/roster_feed.h"

namespace tensorcall::agents {

class Follower {
 public:
  explicit Follower(const MembershipContext& context);
  ~Follower();

  // Null while it follows nobody.
  const LinkPtr& link() const noexcept { return link_; }
  RosterFeed& feed() noexcept { return feed_; }
  // Whether no member that is present is senior to this one.
  bool is_most_senior() const;
  // The members that it would rather follow than the current one.
  std::vector<const MemberInfo*> wanted() const;
  // Starts or ends the search for a new rank 0.
  void step();

  // For the link over which it has joined.
  void follow_founder(LinkPtr link);
  // Follows that member, unless it follows a more senior one. Returns whether it does.
  bool offer(const LinkPtr& link, const MemberInfo& senior);
  // Tells this coordinator and each later one that shutdown has been called.
  void arrive();

  // From the coordinator, or from this member's relay.
  void on_roster(const LinkPtr& from, const wire::Roster& roster);
  void on_closed(const LinkPtr& link, const std::string& reason);

 private:
  class Search;

  const MemberInfo& most_senior_present() const;
  void follow(const LinkPtr& link, const MemberInfo& senior);
  void resume(std::vector<wire::Member> known);
  void report_unlisted(const wire::Roster& whole);
  void on_rank_zero(Contact contact);

  const MembershipContext& context_;
  LinkPtr link_;
  RosterFeed feed_{context_, link_};
  // To the same member, and only in a shutdown.
  std::set<LinkPtr> earlier_links_;
  MemberInfo followed_;
  bool has_arrived_ = false;
  std::int64_t resumes_ = 0;
  const core::Time joined_at_ = core::Clock::now();
  std::unique_ptr<Search> search_;
};

}  // namespace tensorcall::agents
