// Joining, for every rank but 0.

#include <fmt/core.h>

#include "agents/config/addresses.h"
#include "agents/membership/join.h"
#include "core/os/interruption.h"

namespace tensorcall::agents {
namespace {

using namespace std::chrono_literals;

// For rank 0 to say who is missing.
constexpr Duration kLastWord = 1s;

// Nothing if the link ends and the group is elastic, where rank 0 may come back and has nothing to undo.
std::optional<std::vector<Listing>> await_roster(const Options& options, Mailbox& mailbox,
                                                 const LinkPtr& link, core::Time deadline) {
  const std::string timed_out =
      fmt::format("join timed out after {:g} s: ", core::seconds(options.join_timeout));
  for (bool has_asked = false;;) {
    const std::optional<Letter> letter = mailbox.take(deadline, link);
    if (!letter) {
      if (std::exchange(has_asked, true) || core::Interruption::requested())
        throw TimeoutError(timed_out + "rank 0 is still waiting for other ranks");
      send(*link, control(&wire::Control::__set_impatient));
      deadline = core::after(kLastWord);
      continue;
    }
    if (letter->closed && options.elastic) return std::nullopt;
    if (letter->closed) throw JoinError("rank 0 left before the group was complete: " + *letter->closed);
    const wire::Control& message = letter->message;
    if (message.__isset.refusal && !message.refusal.timed_out) throw JoinError(message.refusal.reason);
    if (message.__isset.refusal) {
      throw TimeoutError((has_asked ? timed_out : "join timed out on rank 0: ") + message.refusal.reason);
    }
    if (!message.__isset.roster) continue;
    std::vector<Listing> listings;
    for (const wire::Member& member : message.roster.members) listings.push_back(from_wire(member));
    return listings;
  }
}

std::optional<Joined> try_to_enter(const Meeting& meeting, Mailbox& mailbox, const Listing& self,
                                   core::Time deadline) {
  const Options& options = meeting.options;
  auto [admission, home] = find_rank_zero(meeting, deadline);
  wire::Join join;
  join.world_size = options.world_size;
  join.tls_is_off = options.tls == false;
  join.local_host = admission.connection->local_host();
  // The address that routes to rank 0 is the best guess at one that the others can reach. On rank 0's own
  // machine that may be loopback or a private bridge, and the others know better: they reached rank 0.
  join.member = to_wire(is_on_this_machine(home) ? self : self.with_hosts(join.local_host));
  const LinkPtr link = mailbox.open(*meeting.engine, std::move(admission));
  send(*link, control(&wire::Control::__set_join, join));

  std::optional<std::vector<Listing>> listings = await_roster(options, mailbox, link, deadline);
  if (!listings) return std::nullopt;
  Joined joined{std::move(*listings), home, {{link, 0}}};
  const auto is_self = [&](const Listing& each) { return each.incarnation == self.incarnation; };
  if (std::ranges::none_of(joined.listings, is_self))
    throw JoinError("rank 0 sent a roster without this member");
  return joined;
}

}  // namespace

Joined enter_group(const Meeting& meeting, Mailbox& mailbox, Listing self, core::Time deadline) {
  while (true) {
    if (std::optional<Joined> joined = try_to_enter(meeting, mailbox, self, deadline))
      return std::move(*joined);
  }
}

}  // namespace tensorcall::agents
