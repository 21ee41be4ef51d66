#include "agents/membership/coordinator.h"

#include <fmt/core.h>

#include "serde/control/control.h"

namespace tensorcall::agents {
namespace {

template <class Ranks>
std::string encode_roster(const Roster& roster, const Ranks& ranks) {
  wire::Roster message;
  for (const int rank : ranks) message.members.push_back(to_wire(*roster.at(rank)));
  return serde::to_thrift(control(&wire::Control::__set_roster, message));
}

}  // namespace

void Coordinator::step(bool is_in_charge) {
  // Those who waited through another's time in charge have missed its news.
  if (std::exchange(is_in_charge_, is_in_charge) && !is_in_charge) {
    for (const auto& [rank, link] : std::exchange(by_rank_, {})) {
      link->close("a more senior member coordinates now");
      followers_.erase(link);
    }
  }
  if (!is_in_charge) return changed_.clear();

  std::set<LinkPtr> waiting;
  for (const auto& [link, follower] : followers_) {
    if (follower.resume) waiting.insert(link);
  }
  std::set<LinkPtr> admitted;
  for (const LinkPtr& link : waiting) {
    // A later link of the same member may just have taken its place.
    if (!followers_.contains(link)) continue;
    admit(link, followers_.at(link)) ? void(admitted.insert(link)) : on_closed(link);
  }
  if (changed_.empty() && admitted.empty()) return;

  std::vector<int> everyone;
  for (const auto& [rank, info] : context_.roster.all()) everyone.push_back(rank);
  const std::string whole = admitted.empty() ? "" : encode_roster(context_.roster, everyone);
  const std::string news =
      changed_.empty() ? "" : encode_roster(context_.roster, std::exchange(changed_, {}));
  // Newcomers first. If this member dies in between, the others must not know of one that is still joining.
  for (const auto& [link, follower] : followers_) {
    if (admitted.contains(link)) link->send_control(whole);
  }
  for (const auto& [link, follower] : followers_) {
    if (!admitted.contains(link) && !news.empty()) link->send_control(news);
  }
}

LinkPtr Coordinator::link_to(int rank) const {
  const auto found = by_rank_.find(rank);
  return found != by_rank_.end() ? found->second : nullptr;
}

std::vector<const MemberInfo*> Coordinator::missing() const {
  std::vector<const MemberInfo*> members;
  for (const auto& [rank, info] : context_.roster.all()) {
    if (info.is_present() && rank != context_.rank && !by_rank_.contains(rank)) members.push_back(&info);
  }
  return members;
}

void Coordinator::add_founding_follower(const LinkPtr& link, const MemberInfo& member) {
  followers_[link] = {member};
  by_rank_[member.rank] = link;
}

void Coordinator::decide(const MemberInfo& info) {
  changed_.insert(info.rank);
  ++generation_;
  context_.list(info);
}

std::vector<MemberInfo> Coordinator::rivals_of(const MemberInfo& member) const {
  std::vector<MemberInfo> rivals;
  for (const int rank : std::set{member.rank, context_.roster.rank_named(member.name).value_or(-1)}) {
    const MemberInfo* holder = context_.roster.at(rank);
    if (holder != nullptr && holder->is_present() && holder->incarnation != member.incarnation)
      rivals.push_back(*holder);
  }
  return rivals;
}

void Coordinator::on_resume(const LinkPtr& link, const wire::Resume& resume) {
  const core::Time joined_at = core::Clock::now() - std::max(Duration(resume.age_ns), Duration::zero());
  followers_.insert_or_assign(
      link, Follower{from_wire(resume.member), resume.arrived, resume, resume.number, joined_at});
}

void Coordinator::on_arrived(const LinkPtr& link) {
  if (followers_.contains(link)) followers_.at(link).arrived = true;
}

void Coordinator::on_leave(const LinkPtr& link) {
  if (!followers_.contains(link)) return;
  MemberInfo member = followers_.at(link).member;
  on_closed(link);
  member.state = MemberState::left;
  if (context_.roster.with_incarnation(member.incarnation) != nullptr) decide(member);
}

void Coordinator::on_closed(const LinkPtr& link) {
  const auto gone = followers_.extract(link);
  if (!gone) return;
  if (link_to(gone.mapped().member.rank) == link) by_rank_.erase(gone.mapped().member.rank);
  ++generation_;
}

// Of two with one name, the one that is connected keeps it. Of two with one rank and different names, the
// older member does: a rank 0 that is restarted out of reach of its members gives their ranks to newcomers.
bool Coordinator::admit(const LinkPtr& link, Follower& follower) {
  const wire::Resume resume = *std::exchange(follower.resume, {});
  MemberInfo member = follower.member;
  member.state = MemberState::present;
  std::vector<MemberInfo> rivals = rivals_of(member);
  for (const MemberInfo& rival : rivals) {
    const LinkPtr rivals_link = link_to(rival.rank);
    if (rival.rank != context_.rank && !rivals_link) continue;
    if (rivals_link && rival.name != member.name && follower.joined_at < followers_.at(rivals_link).joined_at)
      continue;
    send(*link,
         refusal(fmt::format("another process has become rank {} ({}) meanwhile", rival.rank, rival.name)));
    return false;
  }
  for (MemberInfo& rival : rivals) {
    if (const LinkPtr rivals_link = link_to(rival.rank)) {
      send(*rivals_link, refusal(fmt::format("'{}' has had rank {} for longer", member.name, rival.rank)));
      on_closed(rivals_link);
    }
    rival.state = MemberState::left;
    decide(rival);
  }
  // Its earlier link has failed at its end, or both ends have dialled at once.
  if (const LinkPtr other = link_to(member.rank); other && other != link) {
    const bool is_stale = follower.resume_number < followers_.at(other).resume_number;
    (is_stale ? link : other)->close("the member has connected again");
    if (is_stale) return false;
    followers_.erase(other);
  }
  by_rank_[member.rank] = link;
  ++generation_;
  const MemberInfo* known = context_.roster.with_incarnation(member.incarnation);
  if (known == nullptr || !known->is_present()) decide(member);
  learn(resume.known);
  return true;
}

// A coordinator that is new to its post, or to the group, may have missed some members.
void Coordinator::learn(const std::vector<wire::Member>& known) {
  for (const wire::Member& member : known) {
    if (member.rank < 0 || member.rank >= kMaxWorldSize || context_.roster.at(member.rank) != nullptr)
      continue;
    MemberInfo info = from_wire(member);
    // Its successor has been given another rank. Nobody else would tell the follower that it has gone.
    if (!rivals_of(info).empty()) info.state = MemberState::left;
    decide(info);
  }
}

}  // namespace tensorcall::agents
