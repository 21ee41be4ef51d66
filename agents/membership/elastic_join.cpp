#include "agents/membership/elastic_join.h"

#include <fmt/core.h>

#include "agents/membership/join.h"

namespace tensorcall::agents {

using namespace std::chrono_literals;

// Rank 0 may have been restarted. The members that it had then find it within this time, and bring their
// ranks.
ElasticJoin::ElasticJoin(const MembershipContext& context, Coordinator& coordinator) noexcept
    : context_(context), coordinator_(coordinator), ranks_are_known_(core::after(1s)) {}

void ElasticJoin::on_join(const LinkPtr& link, const wire::Join& join, const ControlPeer& control_peer) {
  if (!context_.options().elastic) return send(*link, refusal("every rank of the group has come already"));
  if (const auto objection = objection_to(join, context_.options())) return send(*link, refusal(*objection));
  newcomers_.push_back({link, join, control_peer});
}

void ElasticJoin::on_join_timing_out(const LinkPtr& link) {
  const auto is_its = [&](const Newcomer& each) { return each.link == link; };
  if (std::erase_if(newcomers_, is_its) != 0)
    send(*link, refusal("rank 0 cannot tell yet whether the name and the rank are free", true));
}

void ElasticJoin::on_pong(const LinkPtr& link) {
  for (Newcomer& newcomer : newcomers_) {
    if (newcomer.pinged.contains(link)) newcomer.answered.insert(link);
  }
}

// All who are settled in one step share one message to each member.
core::Time ElasticJoin::step() {
  if (newcomers_.empty()) return core::kNever;
  const bool is_early = core::Clock::now() < ranks_are_known_;
  newcomers_.remove_if([&](Newcomer& each) {
    return each.link->closed() || (!(is_early && each.join.member.rank == -1) && settle(each));
  });
  coordinator_.announce_when_due();
  return is_early && !newcomers_.empty() ? ranks_are_known_ : core::kNever;
}

// A rival may be the newcomer's own earlier life, whose end has not been noticed. So it must answer, or its
// link must fail, before the newcomer's turn comes.
bool ElasticJoin::settle(Newcomer& newcomer) {
  const auto refuse = [&](const std::string& reason) {
    send(*newcomer.link, refusal(reason));
    return true;
  };
  const std::optional<int> rank = rank_for(newcomer.join.member);
  if (!rank) return refuse(fmt::format("the group has {} members, which is the most", kMaxWorldSize));
  const MemberInfo member = info_for(newcomer.join, *rank, newcomer.control_peer);
  bool must_wait = false;
  for (const MemberInfo& rival : coordinator_.rivals_of(member)) {
    const LinkPtr link = coordinator_.link_to(rival.rank);
    if (rival.rank == context_.rank || newcomer.answered.contains(link)) {
      const bool same_rank = rival.rank == newcomer.join.member.rank;
      return refuse(same_rank
                        ? fmt::format("two processes claim rank {}", rival.rank)
                        : fmt::format("rank {} is named '{}' already, and is alive", rival.rank, rival.name));
    }
    if (link && newcomer.pinged.insert(link).second) {
      // One that has only just been admitted ignores all that comes before its roster.
      coordinator_.announce();
      send(*link, control(&wire::Control::__set_ping));
    }
    must_wait = must_wait || link;
  }
  if (must_wait) return false;
  wire::Resume resume;
  resume.member = to_wire(member);
  coordinator_.on_resume(newcomer.link, resume);
  coordinator_.admit_waiting();
  return true;
}

// A rank goes to another name only when no fresh one is left, so that a stale rank calls no stranger.
std::optional<int> ElasticJoin::rank_for(const wire::Member& member) {
  if (member.rank != -1) return member.rank;
  if (const std::optional<int> earlier = context_.roster.rank_named(member.name)) return earlier;
  while (context_.roster.at(lowest_fresh_rank_) != nullptr) ++lowest_fresh_rank_;
  if (lowest_fresh_rank_ < kMaxWorldSize) return lowest_fresh_rank_;
  const std::set<int>& vacant = context_.roster.absent();
  return vacant.empty() ? std::nullopt : std::optional(*vacant.begin());
}

}  // namespace tensorcall::agents
