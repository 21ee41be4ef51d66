// Joining, for rank 0.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "agents/auth/listen_ports.h"
#include "agents/config/addresses.h"
#include "agents/config/launchers.h"
#include "agents/config/validate_options.h"
#include "agents/membership/join.h"
#include "agents/membership/roster_relay.h"
#include "core/os/interruption.h"

namespace tensorcall::agents {
namespace {

// Waits for every rank of a group with a fixed size.
class Gathering {
 public:
  Gathering(const Options& options, EventQueue& events, const MemberInfo& self)
      : options_(options), events_(events), members_{{0, self}} {
    for (int rank = 1; rank < options.world_size; ++rank) missing_.insert(missing_.end(), rank);
  }

  void gather(core::Time deadline) {
    while (!missing_.empty()) {
      const std::optional<Event> event = events_.take(deadline);
      if (!event && core::Interruption::requested()) refuse("rank 0 was interrupted in join");
      if (!event) time_out();
      const LinkPtr& link = event->from;
      if (event->opened) {
        control_peers_[link] = *event->opened;
      } else if (event->closed) {
        control_peers_.erase(link);
        // It may start again while the others are still coming.
        if (const auto gone = ranks_.extract(link)) {
          members_.erase(gone.mapped());
          missing_.insert(gone.mapped());
        }
      } else if (event->message.__isset.join && !ranks_.contains(link)) {
        enrol(link, event->message.join);
      } else if (event->message.__isset.join_timing_out) {
        send(*link, refusal(describe_missing(), true));
      }
    }
    require_distinct_names();
  }

  Joined announce(core::Time deadline) {
    Joined joined{.home = kLoopback, .links = ranks_};
    for (const auto& [rank, member] : members_) joined.members.push_back(member);
    for (const auto& [link, control_peer] : control_peers_) {
      if (!ranks_.contains(link)) send(*link, refusal("every rank of the group has come already"));
    }
    distribute_roster(options_, events_, joined, deadline);
    return joined;
  }

 private:
  void enrol(const LinkPtr& link, const wire::Join& join) {
    const int rank = ranks_[link] = join.member.rank;
    if (const auto objection = objection_to(join, options_)) refuse(*objection);
    if (!members_.emplace(rank, info_for(join, rank, control_peers_[link])).second)
      refuse(fmt::format("two processes claim rank {}{}", rank, advice_on_launcher(options_)));
    missing_.erase(rank);
  }

  // Only once all have come, since one that came after the refusal would find nobody to tell it.
  void require_distinct_names() {
    std::map<std::string_view, int> names;
    for (const auto& [rank, member] : members_) {
      if (const auto [other, is_new] = names.emplace(member.name, rank); !is_new)
        refuse(fmt::format("ranks {} and {} are both named '{}'", other->second, rank, member.name));
    }
  }

  std::string describe_missing() const {
    const bool only_here = options_.network_interface.empty() && is_loopback(rendezvous_host(options_));
    return fmt::format(
        "{} did not come{}", describe_ranks(missing_),
        only_here && !is_launched_on_one_machine(options_)
            ? ". Ranks on other machines cannot, unless MASTER_ADDR names rank 0's on every rank"
            : "");
  }

  // Every rank that has come fails with the same error.
  [[noreturn]] void refuse(const std::string& reason) {
    dismiss(refusal(reason));
    throw JoinError(reason);
  }

  [[noreturn]] void time_out() {
    const std::string missing = describe_missing();
    dismiss(refusal(missing, true));
    throw TimeoutError(
        fmt::format("join timed out after {:g} s: {}", core::seconds(options_.join_timeout), missing));
  }

  void dismiss(const wire::Control& message) {
    std::set<LinkPtr> links;
    for (const auto& [link, rank] : ranks_) links.insert(link);
    events_.dismiss(std::move(links), message);
  }

  const Options& options_;
  EventQueue& events_;
  std::map<LinkPtr, ControlPeer> control_peers_;
  std::map<LinkPtr, int> ranks_;
  std::map<int, MemberInfo> members_;
  std::set<int> missing_;
};

}  // namespace

Joined found_group(const RendezvousContext& rendezvous, const std::shared_ptr<EventQueue>& events,
                   const MemberInfo& self, core::Time deadline) {
  std::unique_ptr<Listener> listener;
  if (rendezvous.options.world_size != 1) {
    listener = await_ranks(rendezvous, [engine = rendezvous.engine, events](HandshakeResult result) {
      events->open(*engine, std::move(result));
    });
  }
  if (rendezvous.options.elastic)
    return {.members = {self}, .home = kLoopback, .listener = std::move(listener)};
  Gathering gathering(rendezvous.options, *events, self);
  gathering.gather(deadline);
  // So that nobody mistakes this group for its successor on the same port.
  listener.reset();
  return gathering.announce(deadline);
}

std::optional<std::string> objection_to(const wire::Join& join, const Options& options) {
  const int rank = join.member.rank;
  const bool is_elastic = join.world_size == -1;
  if (is_elastic != options.elastic) {
    return fmt::format("'{}' {} elastic, and rank 0 {}: set elastic (TENSORCALL_ELASTIC) on all or none",
                       join.member.name, is_elastic ? "is" : "is not", options.elastic ? "is" : "is not");
  }
  // Two on one machine can talk all the same, but not with the members on others.
  if (join.tls_is_off != (options.tls == false)) {
    return fmt::format("'{}' {} TLS, and rank 0 {}: set TENSORCALL_TLS=0 on all or none", join.member.name,
                       join.tls_is_off ? "does not use" : "uses", join.tls_is_off ? "does" : "does not");
  }
  if (join.world_size != options.world_size)
    return fmt::format("rank {} has world size {}, and rank 0 has {}", rank, join.world_size,
                       options.world_size);
  if (rank < (is_elastic ? -1 : 0) || rank >= (is_elastic ? kMaxWorldSize : options.world_size))
    return fmt::format("the group can have no rank {}", rank);
  return std::nullopt;
}

MemberInfo info_for(const wire::Join& join, int rank, const ControlPeer& control_peer) {
  wire::Member member = join.member;
  member.rank = rank;
  member.state = wire::MemberState::PRESENT;
  member.behind_nat = join.local_host != control_peer.remote_host;
  return from_wire(member);
}

std::string describe_ranks(const std::set<int>& ranks) {
  constexpr std::size_t kMostListed = 32;
  const auto end = std::ranges::next(ranks.begin(), kMostListed, ranks.end());
  return fmt::format("rank{} {}{}", ranks.size() == 1 ? "" : "s", fmt::join(ranks.begin(), end, ", "),
                     end == ranks.end() ? "" : fmt::format(" and {} more", ranks.size() - kMostListed));
}

}  // namespace tensorcall::agents
