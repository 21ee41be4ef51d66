#include "agents/membership/roster_relay.h"

#include <deque>

#include <fmt/core.h>

#include "core/os/interruption.h"

namespace tensorcall::agents {
namespace {

class RosterDistribution {
 public:
  RosterDistribution(EventQueue& events, const Joined& joined, std::string roster)
      : events_(events), joined_(joined), roster_(std::move(roster)) {}

  void run(Duration timeout, core::Time deadline) {
    begin();
    std::vector<Event> for_membership;
    for (core::Time give_up = core::after(timeout); !unserved_.empty();) {
      std::optional<Event> event = events_.take(std::min(give_up, deadline));
      if (!event) break;
      const wire::Control& message = event->message;
      if (message.__isset.roster_received) {
        on_received(event->from);
        give_up = core::after(timeout);
      } else if (message.__isset.roster_wanted || message.__isset.join_timing_out) {
        serve(event->from);
      } else {
        if (event->closed) {
          unserved_.erase(event->from);
          relays_to_come_.erase(event->from);
        }
        for_membership.push_back(std::move(*event));
      }
      if (relays_to_come_.empty()) serve_those_waiting();
    }
    for (const LinkPtr& link : unserved_) link->send_control(roster_);
    events_.put_back(std::move(for_membership));
  }

 private:
  void begin() {
    std::vector<LinkPtr> by_rank(joined_.members.size());
    for (const auto& [link, rank] : joined_.links) by_rank[rank] = link;
    std::deque<LinkPtr> dial_only;
    for (const MemberInfo& member : std::span(joined_.members).subspan(1)) {
      const LinkPtr& link = by_rank[member.rank];
      unserved_.insert(link);
      (member.can_be_dialled() ? waiting_ : dial_only).push_back(link);
    }
    relays_to_come_.insert(waiting_.begin(), waiting_.end());
    waiting_.insert(waiting_.end(), dial_only.begin(), dial_only.end());
    for (const LinkPtr& link : take_fetchers()) serve(link);
    if (relays_to_come_.empty()) serve_those_waiting();
  }

  void serve_those_waiting() {
    for (const LinkPtr& link : std::exchange(waiting_, {})) serve(link);
  }

  void serve(const LinkPtr& link) {
    if (unserved_.erase(link) != 0) link->send_control(roster_);
  }

  void on_received(const LinkPtr& link) {
    unserved_.erase(link);
    if (relays_to_come_.erase(link) == 0 || waiting_.empty()) return;
    const MemberInfo& relay = joined_.members[joined_.links.at(link)];
    wire::FetchRoster order;
    order.relay = to_wire(relay);
    for (const LinkPtr& fetcher : take_fetchers())
      send(*fetcher, control(&wire::Control::__set_fetch_roster, order));
  }

  std::vector<LinkPtr> take_fetchers() {
    std::vector<LinkPtr> links;
    for (; !waiting_.empty() && links.size() < kServedPerRelay; waiting_.pop_front()) {
      if (unserved_.contains(waiting_.front())) links.push_back(waiting_.front());
    }
    return links;
  }

  EventQueue& events_;
  const Joined& joined_;
  const std::string roster_;
  // Those who have neither confirmed the roster nor been sent it from here.
  std::set<LinkPtr> unserved_;
  // Those who have been told nothing yet. The ones that can be dialled come first, since each adds a relay.
  std::deque<LinkPtr> waiting_;
  // Those who can be dialled, and have yet to confirm the roster.
  std::set<LinkPtr> relays_to_come_;
};

// One member's try at its relay.
class RosterFetch {
 public:
  RosterFetch(const MembershipContext& context, LinkPtr to_rank_zero, const MemberInfo& relay,
              const wire::FetchRoster& order)
      : context_(context),
        to_rank_zero_(std::move(to_rank_zero)),
        relay_(std::make_unique<RelayLink>(context, relay, order,
                                           [this](const std::string& reason) { give_relay_up(reason); })) {}

  std::optional<Event> run(core::Time deadline) {
    std::vector<Event> for_membership;
    std::optional<Event> roster = await_roster(deadline, for_membership);
    context_.events->put_back(std::move(for_membership));
    return roster;
  }

  // Null unless the roster has come from there.
  std::unique_ptr<RelayLink> take_relay(const Event& roster) {
    return is_relay(roster.from) ? std::move(relay_) : nullptr;
  }

 private:
  std::optional<Event> await_roster(core::Time deadline, std::vector<Event>& for_membership) {
    for (bool is_late = false;;) {
      std::optional<Event> event = context_.events->take(deadline);
      if (!event) {
        if (std::exchange(is_late, true) || core::Interruption::requested()) time_out();
        give_relay_up("the join is timing out");
        deadline = core::after(kLastWord);
      } else if (event->task) {
        event->task();
      } else if (event->message.__isset.roster && (event->from == to_rank_zero_ || is_relay(event->from))) {
        return event;
      } else if (event->message.__isset.roster_due && event->from == to_rank_zero_) {
        give_relay_up("the roster is late");
      } else if (event->closed && is_relay(event->from)) {
        give_relay_up(*event->closed);
      } else if (event->closed && event->from == to_rank_zero_) {
        if (context_.options().elastic) return std::nullopt;
        throw JoinError("rank 0 left before the group was complete: " + *event->closed);
      } else {
        for_membership.push_back(std::move(*event));
      }
    }
  }

  bool is_relay(const LinkPtr& link) const noexcept { return relay_ && relay_->link() == link; }

  void give_relay_up(const std::string& reason) {
    if (std::exchange(relay_, {})) ask_coordinator_for_roster(context_, *to_rank_zero_, 0, reason);
  }

  [[noreturn]] void time_out() const {
    throw TimeoutError(fmt::format(
        "join timed out after {:g} s: rank 0 has taken this member in, but the roster has not come",
        core::seconds(context_.options().join_timeout)));
  }

  const MembershipContext& context_;
  const LinkPtr to_rank_zero_;
  std::unique_ptr<RelayLink> relay_;
};

}  // namespace

void distribute_roster(const Options& options, EventQueue& events, const Joined& joined,
                       core::Time deadline) {
  wire::Roster roster;
  roster.is_whole = true;
  roster.is_relayed = joined.members.size() > kLargestUnrelayedGroup;
  for (const MemberInfo& member : joined.members) roster.members.push_back(to_wire(member));
  std::string bytes = encode_control(control(&wire::Control::__set_roster, roster));
  if (!roster.is_relayed) {
    for (const auto& [link, rank] : joined.links) link->send_control(bytes);
    return;
  }
  RosterDistribution(events, joined, std::move(bytes)).run(relay_timeout(options), deadline);
}

void accept_roster(Event event, Joined& joined) {
  const std::uint64_t own_incarnation = joined.members.front().incarnation;
  joined.members = from_wire(event.message.roster);
  if (std::ranges::count(joined.members, own_incarnation, &Member::incarnation) == 0)
    throw JoinError("rank 0 sent a roster without this member");
  joined.position = event.message.roster.position;
  if (!event.message.roster.is_relayed) return;
  joined.roster_to_relay = std::move(event.bytes);
  send(*joined.links.begin()->first, control(&wire::Control::__set_roster_received));
}

std::optional<Event> fetch_roster(const MembershipContext& context, const wire::FetchRoster& order,
                                  Joined& joined, core::Time deadline) {
  RosterFetch fetch(context, joined.links.begin()->first, from_wire(order.relay).with_hosts(joined.home),
                    order);
  std::optional<Event> roster = fetch.run(deadline);
  if (roster && order.__isset.position) joined.relay = fetch.take_relay(*roster);
  return roster;
}

}  // namespace tensorcall::agents
