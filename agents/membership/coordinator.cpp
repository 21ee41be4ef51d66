#include "agents/membership/coordinator.h"

#include <fmt/core.h>

namespace tensorcall::agents {

void Coordinator::step(bool is_in_charge) {
  // Those who waited through another's time in charge have missed its news.
  if (std::exchange(is_in_charge_, is_in_charge) && !is_in_charge) {
    for (const auto& [rank, link] : std::exchange(by_rank_, {})) {
      link->close("a more senior member coordinates now");
      on_closed(link);
    }
  }
  tree_.step();
  if (!is_in_charge) return changed_.clear();
  admit_waiting();
  announce_when_due();
}

core::Time Coordinator::next_step() const noexcept {
  const bool has_news = is_in_charge_ && !(changed_.empty() && admitted_.empty());
  return std::min(tree_.next_step(), has_news ? next_update_ : core::kNever);
}

void Coordinator::admit_waiting() {
  for (auto& [link, resume] : std::exchange(waiting_, {})) {
    // A later link of the same member may just have taken its place.
    if (!followers_.contains(link)) continue;
    if (admit(link, followers_.at(link))) {
      learn(std::exchange(resume.known, {}));
      admitted_.insert_or_assign(link, std::move(resume));
    } else {
      on_closed(link);
    }
  }
}

// Newcomers first. If this member dies in between, the others should not know of one that is still joining.
void Coordinator::announce() {
  if (changed_.empty() && admitted_.empty()) return;
  const Roster& roster = context_.roster;
  tree_.record(std::exchange(changed_, {}));
  for (const auto& [link, resume] : std::exchange(admitted_, {})) {
    const MemberInfo& member = followers_.at(link).member;
    if (resume.number == 0) {
      tree_.add_newcomer(link, member);
    } else if (static_cast<std::uint64_t>(resume.digest) != roster.digest()) {
      tree_.add_with_whole(link, member);
    } else {
      std::set<int> ranks = roster.absent();
      std::ranges::copy_if(resume.absent, std::inserter(ranks, ranks.end()),
                           [&](int rank) { return roster.at(rank) != nullptr; });
      tree_.add_with_entries(link, member, ranks);
    }
  }
  tree_.send_update();
  next_update_ = core::after(tree_.pause());
}

void Coordinator::announce_when_due() {
  if (core::Clock::now() >= next_update_) announce();
}

LinkPtr Coordinator::link_to(int rank) const {
  const auto found = by_rank_.find(rank);
  return found != by_rank_.end() ? found->second : nullptr;
}

const std::vector<const MemberInfo*>& Coordinator::missing() {
  if (std::exchange(missing_as_of_, generation()) == generation()) return missing_;
  missing_.clear();
  for (const auto& [rank, info] : context_.roster.all()) {
    if (info.is_present() && rank != context_.rank && !by_rank_.contains(rank)) missing_.push_back(&info);
  }
  return missing_;
}

void Coordinator::add_founding_follower(const LinkPtr& link, const MemberInfo& member) {
  followers_[link] = {member};
  by_rank_[member.rank] = link;
  tree_.add(link, member);
  ++generation_;
}

void Coordinator::decide(const MemberInfo& info) {
  changed_.insert(info.rank);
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
  followers_.insert_or_assign(link,
                              Follower{from_wire(resume.member), resume.arrived, resume.number, joined_at});
  waiting_.insert_or_assign(link, resume);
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
  waiting_.erase(link);
  admitted_.erase(link);
  tree_.remove(link);
  if (link_to(gone.mapped().member.rank) == link) by_rank_.erase(gone.mapped().member.rank);
  ++generation_;
}

// Of two with one name, the one that is connected keeps it. Of two with one rank and different names, the
// older member does: a rank 0 that is restarted out of reach of its members gives their ranks to newcomers.
bool Coordinator::admit(const LinkPtr& link, const Follower& follower) {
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
    on_closed(other);
  }
  by_rank_[member.rank] = link;
  ++generation_;
  const MemberInfo* known = context_.roster.with_incarnation(member.incarnation);
  if (known == nullptr || !known->is_present()) decide(member);
  return true;
}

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
