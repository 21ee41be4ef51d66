// Rank 0's side of joining an elastic group: it gives each newcomer a rank, or refuses it. For the
// membership's thread.
#pragma once

#include <list>
#include <set>

#include "agents/membership/coordinator.h"

namespace tensorcall::agents {

class ElasticJoin {
 public:
  ElasticJoin(const MembershipContext& context, Coordinator& coordinator) noexcept;

  void on_join(const LinkPtr& link, const wire::Join& join, const ControlPeer& control_peer);
  void on_join_timing_out(const LinkPtr& link);
  void on_pong(const LinkPtr& link);

  // Returns when to step again.
  core::Time step();

 private:
  struct Newcomer {
    LinkPtr link;
    wire::Join join;
    ControlPeer control_peer;
    // The links of the members that have its name or its rank.
    std::set<LinkPtr> pinged;
    std::set<LinkPtr> answered;
  };

  bool settle(Newcomer& newcomer);
  std::optional<int> rank_for(const wire::Member& member);

  const MembershipContext& context_;
  Coordinator& coordinator_;
  const core::Time ranks_are_known_;
  std::list<Newcomer> newcomers_;
  // Every rank below this has had a member.
  int lowest_fresh_rank_ = 0;
};

}  // namespace tensorcall::agents
