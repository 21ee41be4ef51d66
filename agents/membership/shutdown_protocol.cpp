#include "agents/membership/shutdown_protocol.h"

#include "agents/membership/join.h"

namespace tensorcall::agents {

void ShutdownProtocol::on_round(std::int64_t number) {
  unanswered_ = number;
  asked_over_ = follower_.link();
  next_look_ = core::Clock::now();
  backoff_ = kIdleCheckBackoff;
}

void ShutdownProtocol::on_quiet(const LinkPtr& link, const wire::Quiet& quiet) {
  const auto follower = coordinator_.followers().find(link);
  if (follower != coordinator_.followers().end() && quiet.round == round_)
    activity_[follower->second.member.rank] = quiet.activity;
}

core::Time ShutdownProtocol::step() {
  if (asked_over_ != follower_.link()) unanswered_.reset();
  if (unanswered_ && core::Clock::now() >= next_look_) answer_if_idle();
  if (coordinator_.is_in_charge() && idle_check_ != nullptr) {
    coordinate();
  } else {
    generation_.reset();
  }
  return unanswered_ ? next_look_ : core::kNever;
}

std::string ShutdownProtocol::describe_delay() const {
  if (unanswered_) return "this rank still has calls in flight";
  if (!coordinator_.is_in_charge()) return "other ranks have not called it, or have calls in flight";
  std::set<int> late;
  for (const auto& [rank, info] : context_.roster.all()) {
    if (generation_ ? info.is_present() && !activity_.contains(rank) : is_awaited(info)) late.insert(rank);
  }
  return describe_ranks(late) + (generation_ ? " still had calls in flight" : " did not call shutdown");
}

bool ShutdownProtocol::is_awaited(const MemberInfo& member) const {
  if (!member.is_present() || member.rank == context_.rank) return false;
  const LinkPtr link = coordinator_.link_to(member.rank);
  return !link || !coordinator_.followers().at(link).arrived;
}

// It is asked after each arrival, so it begins with the member that it waited for last time.
bool ShutdownProtocol::have_all_arrived() {
  const std::map<int, MemberInfo>& members = context_.roster.all();
  const auto awaited = [&](const auto& each) { return is_awaited(each.second); };
  auto found = std::find_if(members.lower_bound(last_awaited_), members.end(), awaited);
  if (found == members.end()) found = std::ranges::find_if(members, awaited);
  if (found == members.end()) return true;
  last_awaited_ = found->first;
  return false;
}

void ShutdownProtocol::coordinate() {
  if (generation_ != coordinator_.generation()) {
    generation_.reset();
    unanswered_.reset();
    if (!have_all_arrived()) return;
    generation_ = coordinator_.generation();
    activity_.clear();
    begin_round();
  } else if (activity_.size() > coordinator_.followers().size()) {
    are_over_ = activity_ == before_;
    if (!are_over_) begin_round();
  }
}

void ShutdownProtocol::begin_round() {
  before_ = std::exchange(activity_, {});
  wire::Round round;
  round.number = ++round_;
  for (const auto& [link, follower] : coordinator_.followers())
    send(*link, control(&wire::Control::__set_round, round));
  on_round(round_);
}

void ShutdownProtocol::answer_if_idle() {
  const std::optional<std::uint64_t> activity =
      idle_check_ != nullptr ? idle_check_->activity() : std::nullopt;
  next_look_ = core::after(backoff_.next());
  if (!activity) return;
  wire::Quiet quiet;
  quiet.activity = static_cast<std::int64_t>(*activity);
  quiet.round = *std::exchange(unanswered_, {});
  if (asked_over_) return send(*asked_over_, control(&wire::Control::__set_quiet, quiet));
  activity_[context_.rank] = quiet.activity;
}

}  // namespace tensorcall::agents
