// Rank 0's side of joining and shutting down.

#include <map>
#include <set>

#include <fmt/format.h>

#include "agents/addresses.h"
#include "agents/listening.h"
#include "agents/mailbox.h"
#include "agents/membership.h"
#include "core/interruption.h"
#include "serde/control.h"

namespace tensorcall::agents {
namespace {

using namespace std::chrono_literals;

// How long rank 0 stays for its last message to be read.
constexpr Duration kFarewell = 2s;

template <class Ranks>
std::string describe(const Ranks& ranks) {
  constexpr std::size_t kMostListed = 32;
  const auto end = std::next(ranks.begin(), std::min(ranks.size(), kMostListed));
  return fmt::format("rank{} {}{}", ranks.size() == 1 ? "" : "s", fmt::join(ranks.begin(), end, ", "),
                     end == ranks.end() ? "" : fmt::format(" and {} more", ranks.size() - kMostListed));
}

class Coordinator final : public Membership {
 public:
  explicit Coordinator(Meeting meeting) : meeting_(std::move(meeting)) {}

  Roster join(Member self, core::Time deadline) override {
    const int world_size = meeting_.options.world_size;
    names_[self.name] = 0;
    members_[0] = std::move(self);
    if (world_size > 1) gather(deadline);

    Roster roster;
    wire::Roster message;
    for (auto& [rank, member] : std::exchange(members_, {})) {
      message.members.push_back(to_wire(rank, member));
      fill_empty_hosts(member, kLoopback);
      roster.push_back(std::move(member));
    }
    wire::Control control;
    control.__set_roster(message);
    broadcast(control);
    return roster;
  }

  // One idle round proves nothing, as a call may be on its way from a rank that answers late to one that
  // answered early. Two with the same activity prove that all were idle at once, between them.
  void shutdown(core::Time deadline) override {
    collect(deadline, "did not call shutdown");
    wire::Control round;
    round.__set_round({});
    std::map<int, std::int64_t> before;
    std::map<int, std::int64_t> activity;
    do {
      broadcast(round);
      const std::int64_t own = await_idle(*meeting_.engine, deadline);
      before = std::exchange(activity, collect(deadline, "still had calls in flight"));
      activity[0] = own;
    } while (activity != before);
    wire::Control finished;
    finished.__set_finished({});
    dismiss(finished);
  }

 private:
  void gather(core::Time deadline) {
    // It closes with this function, so that nobody mistakes this group for its successor on the same port.
    const auto listener =
        await_ranks(meeting_, [engine = meeting_.engine, mailbox = mailbox_](Admission admission) {
          mailbox->open(*engine, std::move(admission));
        });
    while (std::ssize(members_) < meeting_.options.world_size) {
      const std::optional<Letter> letter = mailbox_->take(deadline);
      if (!letter && core::Interruption::requested()) refuse<JoinError>("rank 0 was interrupted in join");
      if (!letter) refuse<TimeoutError>(describe_timeout());
      if (letter->message.__isset.join) {
        enrol(letter->from, letter->message.join);
      } else if (letter->closed && followers_.contains(letter->from)) {
        // It may start again while the others are still coming.
        names_.erase(members_.extract(followers_.extract(letter->from).mapped()).mapped().name);
      }
    }
  }

  void enrol(const std::shared_ptr<rpc::Link>& link, const wire::Join& join) {
    const int rank = join.member.rank;
    const int world_size = meeting_.options.world_size;
    followers_[link] = rank;
    if (join.world_size != world_size || rank < 0 || rank >= world_size) {
      refuse<JoinError>(
          fmt::format("rank {} has world size {}, and rank 0 has {}", rank, join.world_size, world_size));
    }
    if (!members_.emplace(rank, from_wire(join.member)).second) {
      refuse<JoinError>(fmt::format("two processes claim rank {}", rank));
    }
    if (const auto [other, is_new] = names_.emplace(join.member.name, rank); !is_new) {
      refuse<JoinError>(
          fmt::format("ranks {} and {} are both named '{}'", other->second, rank, other->first));
    }
  }

  std::string describe_timeout() const {
    std::vector<int> missing;
    for (int rank = 0; rank < meeting_.options.world_size; ++rank) {
      if (!members_.contains(rank)) missing.push_back(rank);
    }
    const bool only_here =
        meeting_.options.network_interface.empty() && is_loopback(rendezvous_host(meeting_.options));
    return fmt::format(
        "join timed out after {:g} s: {} did not come{}", core::seconds(meeting_.options.join_timeout),
        describe(missing),
        only_here ? ". Ranks on other machines cannot, unless MASTER_ADDR names rank 0's on every rank" : "");
  }

  // Every rank that has come fails with the same error.
  template <class ErrorType>
  [[noreturn]] void refuse(const std::string& reason) {
    wire::Refusal refusal;
    refusal.reason = reason;
    refusal.timed_out = std::is_same_v<ErrorType, TimeoutError>;
    wire::Control control;
    control.__set_refusal(refusal);
    dismiss(control);
    throw ErrorType(reason);
  }

  // Waits for an Arrived or a Quiet from each live follower, and returns their activity.
  std::map<int, std::int64_t> collect(core::Time deadline, std::string_view complaint) {
    std::set<int> awaited;
    for (const auto& [link, rank] : followers_) awaited.insert(rank);
    std::map<int, std::int64_t> activity;
    while (!awaited.empty()) {
      const std::optional<Letter> letter = mailbox_->take(deadline);
      if (!letter) throw TimeoutError(fmt::format("shutdown timed out: {} {}", describe(awaited), complaint));
      const auto follower = followers_.find(letter->from);
      if (follower == followers_.end()) continue;
      const int rank = follower->second;
      if (letter->closed) {
        meeting_.engine->logger().log(LogLevel::warning, "rank {} left without shutdown: {}", rank,
                                      *letter->closed);
        followers_.erase(follower);
        awaited.erase(rank);
      } else if (letter->message.__isset.arrived || letter->message.__isset.quiet) {
        activity[rank] = letter->message.quiet.activity;
        awaited.erase(rank);
      }
    }
    return activity;
  }

  void broadcast(const wire::Control& message) {
    const std::string bytes = serde::to_thrift(message);
    for (const auto& [link, rank] : followers_) link->send_control(bytes);
  }

  // Closing first could discard the message, so this waits for the followers to close.
  void dismiss(const wire::Control& message) {
    broadcast(message);
    const core::Time deadline = core::after(kFarewell);
    while (!followers_.empty()) {
      const std::optional<Letter> letter = mailbox_->take(deadline);
      if (!letter) return;
      if (letter->closed) {
        followers_.erase(letter->from);
      } else if (followers_.emplace(letter->from, -1).second) {
        send(*letter->from, message);
      }
    }
  }

  const Meeting meeting_;
  const std::shared_ptr<Mailbox> mailbox_ = std::make_shared<Mailbox>();
  std::map<std::shared_ptr<rpc::Link>, int> followers_;
  // While the group forms.
  std::map<int, Member> members_;
  std::map<std::string, int> names_;
};

}  // namespace

std::unique_ptr<Membership> make_coordinator(Meeting meeting) {
  return std::make_unique<Coordinator>(std::move(meeting));
}

}  // namespace tensorcall::agents
