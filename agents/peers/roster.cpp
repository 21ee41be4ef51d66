#include "agents/peers/roster.h"

#include <algorithm>

namespace tensorcall::agents {
namespace {

// Incarnations are random already. The factor is odd, and ties one to its rank.
std::uint64_t share_of_digest(const Member& member) noexcept {
  return member.incarnation * (2 * static_cast<std::uint64_t>(member.rank) + 1);
}

}  // namespace

using Kind = MemberChange::Kind;

MemberInfo MemberInfo::with_hosts(const std::string& host) const {
  MemberInfo filled = *this;
  for (auto& [transport, endpoint] : filled.endpoints) {
    if (endpoint.host.empty()) endpoint.host = host;
  }
  return filled;
}

const MemberInfo* Roster::at(int rank) const noexcept {
  const auto found = infos_.find(rank);
  return found != infos_.end() ? &found->second : nullptr;
}

const MemberInfo* Roster::with_incarnation(std::uint64_t incarnation) const noexcept {
  const auto found = by_incarnation_.find(incarnation);
  return found != by_incarnation_.end() ? at(found->second) : nullptr;
}

void Roster::set(MemberInfo info, const std::function<void()>& prepare) {
  const std::lock_guard announcing(announcing_mutex_);
  std::optional<MemberInfo> old;
  {
    const std::lock_guard lock(mutex_);
    if (const MemberInfo* known = at(info.rank)) {
      old = *known;
      digest_ -= share_of_digest(*old);
      by_incarnation_.erase(old->incarnation);
      if (const auto named = by_name_.find(old->name); named != by_name_.end() && named->second == old->rank)
        by_name_.erase(named);
      // The hosts that this member has filled in are the better ones.
      if (old->incarnation == info.incarnation) info.endpoints = old->endpoints;
    }
    if (info.is_present() || !by_name_.contains(info.name)) by_name_[info.name] = info.rank;
    by_incarnation_[info.incarnation] = info.rank;
    infos_[info.rank] = info;
    info.is_present() ? void(absent_.erase(info.rank)) : void(absent_.insert(info.rank));
    digest_ += share_of_digest(info);
    ++version_;
  }
  prepare();
  const bool was_present = old && old->is_present();
  if (was_present && info.is_present() && old->incarnation == info.incarnation) return;
  if (was_present) has_lost_a_member_ = true;
  if (!is_announcing_ || is_cut_off_) return;
  if (was_present) announce(watchers_, Kind::left, *old);
  if (info.is_present()) announce(watchers_, Kind::joined, info);
}

void Roster::set_home(const std::string& host) {
  const std::lock_guard lock(mutex_);
  if (host == home_) return;
  for (auto& [rank, info] : infos_) info = info.with_hosts(home_);
  home_ = host;
}

void Roster::set_cut_off(bool is_cut_off, int own_rank) {
  const std::lock_guard announcing(announcing_mutex_);
  if (std::exchange(is_cut_off_, is_cut_off) == is_cut_off || !is_announcing_) return;
  if (!is_cut_off) return announce_present(watchers_);
  has_lost_a_member_ = true;
  // A program that takes over when it is the only one left must know by then that it is out itself.
  std::vector<Member> gone = present();
  std::stable_partition(gone.begin(), gone.end(), [&](const Member& each) { return each.rank == own_rank; });
  for (const Member& member : gone) announce(watchers_, Kind::left, member);
}

void Roster::begin_announcing() {
  const std::lock_guard announcing(announcing_mutex_);
  is_announcing_ = true;
  announce_present(watchers_);
}

std::optional<MemberInfo> Roster::find(int rank) const {
  const std::lock_guard lock(mutex_);
  const MemberInfo* info = at(rank);
  return info != nullptr ? std::optional(info->with_hosts(home_)) : std::nullopt;
}

std::optional<MemberInfo> Roster::find_as_listed(int rank) const {
  const std::lock_guard lock(mutex_);
  const MemberInfo* info = at(rank);
  return info != nullptr ? std::optional(*info) : std::nullopt;
}

std::optional<int> Roster::rank_named(std::string_view name) const {
  const std::lock_guard lock(mutex_);
  const auto found = by_name_.find(name);
  return found != by_name_.end() ? std::optional(found->second) : std::nullopt;
}

std::optional<int> Roster::rank_of_incarnation(std::uint64_t incarnation) const {
  const std::lock_guard lock(mutex_);
  const MemberInfo* info = with_incarnation(incarnation);
  return info != nullptr ? std::optional(info->rank) : std::nullopt;
}

std::optional<MemberState> Roster::state_of(std::uint64_t incarnation) const {
  const std::lock_guard lock(mutex_);
  const MemberInfo* info = with_incarnation(incarnation);
  return info != nullptr ? std::optional(info->state) : std::nullopt;
}

std::vector<Member> Roster::present() const {
  const std::lock_guard announcing(announcing_mutex_);
  const std::lock_guard lock(mutex_);
  std::vector<Member> members;
  for (const auto& [rank, info] : infos_) {
    if (info.is_present()) members.push_back(info);
  }
  return members;
}

std::vector<Member> Roster::members() const {
  const std::lock_guard announcing(announcing_mutex_);
  return is_cut_off_ ? std::vector<Member>() : present();
}

void Roster::watch(Watcher watcher) {
  const std::lock_guard announcing(announcing_mutex_);
  watchers_.push_back(std::make_shared<const Watcher>(std::move(watcher)));
  if (is_announcing_) announce_present({watchers_.back()});
}

void Roster::announce(const Watchers& watchers, Kind kind, const Member& member) {
  if (watchers.empty()) return;
  auto tell = [watchers, change = MemberChange{kind, member}, strand = strand_, &scheduler = scheduler_,
               &logger = logger_] {
    const core::Lineage lineage;
    for (const auto& watcher : watchers) {
      try {
        (*watcher)(change);
      } catch (const std::exception& error) {
        logger.log(LogLevel::error, "a callback of watch_members threw: {}", error.what());
      } catch (...) {
        logger.log(LogLevel::error, "a callback of watch_members threw what is no std::exception");
      }
    }
    if (!lineage.forked()) strand->next(scheduler);
  };
  strand_->post(detail::make_task(std::move(tell)), scheduler_);
}

void Roster::announce_present(const Watchers& watchers) {
  for (const Member& member : members()) announce(watchers, Kind::joined, member);
}

}  // namespace tensorcall::agents
