#include "agents/membership/roster_relay.h"

#include <deque>

#include <fmt/core.h>

#include "core/os/interruption.h"

namespace tensorcall::agents {
namespace {

using namespace std::chrono_literals;

// Up to this size, rank 0 sends the roster to each member, which saves them a handshake.
constexpr std::size_t kLargestUnrelayedGroup = 64;
constexpr int kFetchersPerRelay = 8;
// For the next confirmation. A relay may be frozen, or behind a firewall that drops packets.
constexpr Duration kRelayTimeout = 1s;

class RosterDistribution {
 public:
  RosterDistribution(EventQueue& events, const Joined& joined, std::string roster)
      : events_(events), joined_(joined), roster_(std::move(roster)) {}

  void run(Duration relay_timeout, core::Time deadline) {
    begin();
    std::vector<Event> for_membership;
    for (core::Time give_up = core::after(relay_timeout); !unserved_.empty();) {
      std::optional<Event> event = events_.take(std::min(give_up, deadline));
      if (!event) break;
      const wire::Control& message = event->message;
      if (message.__isset.roster_received) {
        on_received(event->from);
        give_up = core::after(relay_timeout);
      } else if (message.__isset.roster_wanted || message.__isset.join_timing_out) {
        serve(event->from);
      } else {
        if (event->closed) unserved_.erase(event->from);
        for_membership.push_back(std::move(*event));
      }
    }
    for (const LinkPtr& link : unserved_) link->send_control(roster_);
    events_.put_back(std::move(for_membership));
  }

 private:
  void begin() {
    std::vector<LinkPtr> by_rank(joined_.members.size());
    for (const auto& [link, rank] : joined_.links) by_rank[rank] = link;
    for (const MemberInfo& member : std::span(joined_.members).subspan(1)) {
      const LinkPtr& link = by_rank[member.rank];
      if (!member.can_be_dialled()) {
        link->send_control(roster_);
        continue;
      }
      unserved_.insert(link);
      waiting_.push_back(link);
    }
    for (const LinkPtr& link : take_fetchers()) serve(link);
  }

  void serve(const LinkPtr& link) {
    if (unserved_.erase(link) != 0) link->send_control(roster_);
  }

  void on_received(const LinkPtr& link) {
    unserved_.erase(link);
    const auto from = joined_.links.find(link);
    if (from == joined_.links.end() || waiting_.empty()) return;
    const MemberInfo& relay = joined_.members[from->second];
    // A member takes a link from a senior one for an offer to coordinate.
    if (!is_senior(relay, joined_.members[joined_.links.at(waiting_.front())])) return;
    wire::FetchRoster order;
    order.relay = to_wire(relay);
    for (const LinkPtr& fetcher : take_fetchers())
      send(*fetcher, control(&wire::Control::__set_fetch_roster, order));
  }

  std::vector<LinkPtr> take_fetchers() {
    std::vector<LinkPtr> links;
    for (; !waiting_.empty() && links.size() < kFetchersPerRelay; waiting_.pop_front()) {
      if (unserved_.contains(waiting_.front())) links.push_back(waiting_.front());
    }
    return links;
  }

  EventQueue& events_;
  const Joined& joined_;
  const std::string roster_;
  // Those who have neither confirmed the roster nor been sent it from here.
  std::set<LinkPtr> unserved_;
  // Those who have been told nothing yet, by rank.
  std::deque<LinkPtr> waiting_;
};

// One member's try at its relay.
class RosterFetch : public std::enable_shared_from_this<RosterFetch> {
 public:
  RosterFetch(const MembershipContext& context, LinkPtr to_rank_zero) noexcept
      : context_(context), to_rank_zero_(std::move(to_rank_zero)) {}
  RosterFetch(const RosterFetch&) = delete;
  RosterFetch& operator=(const RosterFetch&) = delete;
  ~RosterFetch() {
    if (to_relay_) to_relay_->close("the roster has come");
  }

  Event run(const MemberInfo& relay, core::Time deadline) {
    context_.dialler.dial(relay, [weak = weak_from_this(), events = context_.events](Dialled dialled) {
      events->post([weak, outcome = std::make_shared<Dialled>(std::move(dialled))] {
        if (const auto self = weak.lock()) self->on_dialled(std::move(*outcome));
      });
    });
    std::vector<Event> for_membership;
    for (bool is_late = false;;) {
      std::optional<Event> event = context_.events->take(deadline);
      if (!event) {
        if (std::exchange(is_late, true) || core::Interruption::requested()) time_out();
        ask_rank_zero("the join is timing out");
        deadline = core::after(kLastWord);
      } else if (event->task) {
        event->task();
      } else if (event->from != to_rank_zero_ && event->from != to_relay_) {
        for_membership.push_back(std::move(*event));
      } else if (event->message.__isset.roster) {
        context_.events->put_back(std::move(for_membership));
        return std::move(*event);
      } else if (event->closed && event->from == to_relay_) {
        ask_rank_zero(*event->closed);
      } else if (event->closed) {
        throw JoinError("rank 0 left before the group was complete: " + *event->closed);
      }
    }
  }

 private:
  void on_dialled(Dialled dialled) {
    if (!dialled.result.connection) return ask_rank_zero(describe(dialled.refusals));
    to_relay_ = context_.events->open(*context_.rendezvous.engine, std::move(dialled.result));
    send(*to_relay_, control(&wire::Control::__set_roster_wanted));
  }

  void ask_rank_zero(const std::string& reason) const {
    context_.logger().log(LogLevel::info, "asking rank 0 for the roster, as its relay has not sent it: {}",
                          reason);
    send(*to_rank_zero_, control(&wire::Control::__set_roster_wanted));
  }

  [[noreturn]] void time_out() const {
    throw TimeoutError(fmt::format("join timed out after {:g} s: every rank has come, but the roster has not",
                                   core::seconds(context_.options().join_timeout)));
  }

  const MembershipContext& context_;
  const LinkPtr to_rank_zero_;
  LinkPtr to_relay_;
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
  // Those who have joined may call the rest already, and must not take them for frozen.
  const Duration relay_timeout = std::min(kRelayTimeout, options.heartbeat_timeout / 4);
  RosterDistribution(events, joined, std::move(bytes)).run(relay_timeout, deadline);
}

void accept_roster(Event event, Joined& joined) {
  const std::uint64_t own_incarnation = joined.members.front().incarnation;
  joined.members = from_wire(event.message.roster);
  if (std::ranges::count(joined.members, own_incarnation, &Member::incarnation) == 0)
    throw JoinError("rank 0 sent a roster without this member");
  if (!event.message.roster.is_relayed) return;
  joined.roster_to_relay = std::move(event.bytes);
  send(*joined.links.begin()->first, control(&wire::Control::__set_roster_received));
}

void fetch_roster(const MembershipContext& context, Joined& joined) {
  const auto fetch = std::make_shared<RosterFetch>(context, joined.links.begin()->first);
  accept_roster(fetch->run(*joined.relay, joined.deadline), joined);
}

}  // namespace tensorcall::agents
