// Joining and shutting down, for every rank but 0.

#include <fmt/core.h>

#include "agents/addresses.h"
#include "agents/mailbox.h"
#include "agents/membership.h"

namespace tensorcall::agents {
namespace {

class Follower final : public Membership {
 public:
  explicit Follower(Meeting meeting) : meeting_(std::move(meeting)) {}

  Roster join(Member self, core::Time deadline) override {
    auto [admission, rank_zero_host] = find_rank_zero(meeting_, deadline);
    // The address that routes to rank 0 is the best guess at one that the others can reach. On rank 0's own
    // machine that may be loopback or a private bridge, and the others know better: they reached rank 0.
    if (!is_on_this_machine(rank_zero_host)) fill_empty_hosts(self, admission.connection->local_host());
    coordinator_ = mailbox_->open(*meeting_.engine, std::move(admission));
    wire::Join join;
    join.member = to_wire(meeting_.options.rank, self);
    join.world_size = meeting_.options.world_size;
    wire::Control control;
    control.__set_join(join);
    send(*coordinator_, control);
    Roster roster = await_roster(deadline);
    for (Member& member : roster) fill_empty_hosts(member, rank_zero_host);
    return roster;
  }

  void shutdown(core::Time deadline) override {
    wire::Control arrived;
    arrived.__set_arrived({});
    send(*coordinator_, arrived);
    while (true) {
      const std::optional<Letter> letter = mailbox_->take(deadline);
      if (!letter)
        throw TimeoutError("shutdown timed out: other ranks have not called it, or have calls in flight");
      if (letter->closed)
        throw PeerLostError("rank 0 left before the group had shut down: " + *letter->closed);
      if (letter->message.__isset.finished) return;
      if (!letter->message.__isset.round) continue;
      wire::Quiet quiet;
      quiet.activity = await_idle(*meeting_.engine, deadline);
      wire::Control control;
      control.__set_quiet(quiet);
      send(*coordinator_, control);
    }
  }

 private:
  Roster await_roster(core::Time deadline) {
    while (const std::optional<Letter> letter = mailbox_->take(deadline)) {
      if (letter->closed) throw JoinError("rank 0 left before the group was complete: " + *letter->closed);
      const wire::Control& message = letter->message;
      if (message.__isset.refusal && message.refusal.timed_out) throw TimeoutError(message.refusal.reason);
      if (message.__isset.refusal) throw JoinError(message.refusal.reason);
      if (!message.__isset.roster) continue;
      if (std::ssize(message.roster.members) != meeting_.options.world_size) {
        throw JoinError("rank 0 sent a roster of the wrong size");
      }
      Roster roster;
      for (const wire::Member& member : message.roster.members) roster.push_back(from_wire(member));
      return roster;
    }
    throw TimeoutError(fmt::format("join timed out after {:g} s: rank 0 is still waiting for other ranks",
                                   core::seconds(meeting_.options.join_timeout)));
  }

  const Meeting meeting_;
  const std::shared_ptr<Mailbox> mailbox_ = std::make_shared<Mailbox>();
  std::shared_ptr<rpc::Link> coordinator_;
};

}  // namespace

std::unique_ptr<Membership> make_follower(Meeting meeting) {
  return std::make_unique<Follower>(std::move(meeting));
}

}  // namespace tensorcall::agents
