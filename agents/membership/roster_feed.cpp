#include "agents/membership/roster_feed.h"

namespace tensorcall::agents {

void RosterFeed::begin(const wire::RosterPosition& position, std::unique_ptr<RelayLink> relay) {
  log_.restart(position.coordinator, position.version);
  relay_ = std::move(relay);
}

void RosterFeed::reset() {
  begin({}, nullptr);
  for (const auto& [link, wanted] : std::exchange(served_, {}))
    link->close("the relay has lost its coordinator");
}

// The answer to a Resume is relative to the roster as it was then, so nothing may change that meanwhile.
bool RosterFeed::is_news(const wire::Roster& update) const noexcept {
  if (!update.__isset.position) return true;
  if (log_.coordinator() == 0) return update.position.since == 0;
  return update.position.version > log_.version();
}

void RosterFeed::pass_on(const wire::Roster& update) {
  if (!update.__isset.position) return;
  if (update.position.since == 0) {
    log_.restart(update.position.coordinator, update.position.version);
  } else {
    std::set<int> ranks;
    for (const wire::Member& member : update.members) ranks.insert(member.rank);
    log_.record(update.position.version, ranks);
  }
  for (auto& [link, wanted] : served_) serve(*link, wanted);
}

// One that has crossed a Resume is void.
void RosterFeed::on_new_relay(const wire::FetchRoster& order) {
  if (log_.coordinator() == 0) return;
  const std::optional<MemberInfo> relay = context_.roster.find(order.relay.rank);
  if (!relay) return give_relay_up("it is unknown");
  relay_ = std::make_unique<RelayLink>(context_, *relay, order,
                                       [this](const std::string& reason) { give_relay_up(reason); });
}

void RosterFeed::on_due(std::int64_t version) {
  if (relay_ && log_.version() < version) give_relay_up("an update is late");
}

// This member may have yet to get what the other wants, or to hear from that coordinator at all.
void RosterFeed::on_wanted(const LinkPtr& link, const wire::RosterPosition& position) {
  serve(*link, served_[link] = position);
}

void RosterFeed::on_closed(const LinkPtr& link, const std::string& reason) {
  served_.erase(link);
  if (is_relay(link)) give_relay_up(reason);
}

void RosterFeed::serve(rpc::Link& link, wire::RosterPosition& wanted) {
  if (wanted.coordinator != log_.coordinator() || log_.version() < wanted.version) return;
  if (wanted.since < log_.version())
    link.send_control(log_.encode_since(std::exchange(wanted.since, log_.version())));
}

void RosterFeed::give_relay_up(const std::string& reason) {
  relay_.reset();
  ask_coordinator_for_roster(context_, *to_coordinator_, log_.version(), reason);
}

}  // namespace tensorcall::agents
