// Joining, for every rank but 0.

#include <fmt/core.h>

#include "agents/config/addresses.h"
#include "agents/membership/join.h"
#include "agents/membership/roster_relay.h"
#include "core/os/interruption.h"

namespace tensorcall::agents {
namespace {

// Returns the roster, or where to fetch it. Nothing if the link ends and the group is elastic, where rank 0
// may come back and has nothing to undo.
std::optional<Event> await_admission(const Options& options, EventQueue& events, const LinkPtr& link,
                                     core::Time deadline) {
  const std::string timed_out =
      fmt::format("join timed out after {:g} s: ", core::seconds(options.join_timeout));
  for (bool has_asked = false;;) {
    std::optional<Event> event = events.take(deadline, link);
    if (!event) {
      if (std::exchange(has_asked, true) || core::Interruption::requested())
        throw TimeoutError(timed_out + "rank 0 is still waiting for other ranks");
      send(*link, control(&wire::Control::__set_join_timing_out));
      deadline = core::after(kLastWord);
      continue;
    }
    if (event->closed && options.elastic) return std::nullopt;
    if (event->closed) throw JoinError("rank 0 left before the group was complete: " + *event->closed);
    const wire::Control& message = event->message;
    if (message.__isset.refusal && !message.refusal.timed_out) throw JoinError(message.refusal.reason);
    if (message.__isset.refusal) {
      throw TimeoutError((has_asked ? timed_out : "join timed out on rank 0: ") + message.refusal.reason);
    }
    if (message.__isset.roster || message.__isset.fetch_roster) return event;
  }
}

std::optional<Joined> try_to_enter(const MembershipContext& context, const MemberInfo& self,
                                   core::Time deadline) {
  const RendezvousContext& rendezvous = context.rendezvous;
  EventQueue& events = *context.events;
  const Options& options = rendezvous.options;
  auto [result, home] = find_rank_zero(rendezvous, deadline);
  wire::Join join;
  join.world_size = options.world_size;
  join.tls_is_off = options.tls == false;
  join.local_host = result.connection->local_host();
  // The address that routes to rank 0 is the best guess at one that the others can reach. On rank 0's own
  // machine that may be loopback or a private bridge, and the others know better: they reached rank 0.
  join.member = to_wire(is_on_this_machine(home) ? self : self.with_hosts(join.local_host));
  const LinkPtr link = events.open(*rendezvous.engine, std::move(result));
  send(*link, control(&wire::Control::__set_join, join));

  std::optional<Event> answer = await_admission(options, events, link, deadline);
  if (!answer) return std::nullopt;
  Joined joined{.members = {self}, .home = home, .links = {{link, 0}}};
  if (answer->message.__isset.fetch_roster)
    answer = fetch_roster(context, answer->message.fetch_roster, joined, deadline);
  if (!answer) return std::nullopt;
  accept_roster(std::move(*answer), joined);
  return joined;
}

}  // namespace

Joined enter_group(const MembershipContext& context, const MemberInfo& self, core::Time deadline) {
  while (true) {
    if (std::optional<Joined> joined = try_to_enter(context, self, deadline)) return std::move(*joined);
  }
}

}  // namespace tensorcall::agents
