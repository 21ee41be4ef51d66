#include "agents/membership/failure_detector.h"

#include <fmt/core.h>

namespace tensorcall::agents {

using namespace std::chrono_literals;

constexpr Duration kLongestWaitForADial = 30s;
// A new coordinator misses every member at once. Those that are alive come by themselves, so it dials them a
// few at a time, and most have come before their turn.
constexpr int kFirstDialsAtOnce = 64;
constexpr Duration kPauseBetweenFirstDials = 50ms;
constexpr std::size_t kSuspectsPerMillisecondOfRest = 64;

core::Time FailureDetector::step(const std::vector<const MemberInfo*>& wanted,
                                 const std::multiset<std::uint64_t>& linked) {
  const Options& options = context_.options();
  const core::Time now = core::Clock::now();
  core::Time next = core::kNever;
  std::map<std::uint64_t, Suspect> before = std::exchange(suspects_, {});
  std::vector<std::pair<MemberInfo, std::string>> lost;
  const MemberInfo* silent_coordinator = nullptr;
  auto new_suspect = [&, count = 0]() mutable {
    const Duration delay =
        std::min(count++ / kFirstDialsAtOnce * kPauseBetweenFirstDials, *options.eviction_timeout / 4);
    return Suspect{now, now + delay, {10ms, longest_pause()}};
  };
  for (const MemberInfo* member : wanted) {
    auto known = before.extract(member->incarnation);
    const auto listed = known ? suspects_.insert(std::move(known)).position
                              : suspects_.emplace(member->incarnation, new_suspect()).first;
    Suspect& suspect = listed->second;
    const std::optional<std::string> absence = std::exchange(suspect.absence, {});
    // One that cannot be dialled comes by itself at once, if it is alive.
    const Duration timeout =
        member->can_be_dialled()
            ? *options.eviction_timeout
            : std::min({*options.eviction_timeout, options.heartbeat_timeout, kLongestWaitForADial});
    const core::Time give_up = member->is_present() ? core::after(timeout, suspect.since) : core::kNever;
    const bool has_link = linked.contains(member->incarnation);
    if (member->is_present() && absence && !has_link) {
      lost.emplace_back(*member, *absence);
    } else if (now >= give_up && must_wait_for(*member)) {
      silent_coordinator = member;
    } else if (now >= give_up) {
      lost.emplace_back(*member, fmt::format("it has been unreachable for {:g} s", core::seconds(timeout)));
    }
    if (now < give_up) next = std::min(next, give_up);
    if (has_link || member->endpoints.empty()) continue;
    if (now >= suspect.next_dial) dial(*member, suspect, now);
    next = std::min(next, suspect.next_dial);
  }
  rests_until_ = now + std::chrono::milliseconds(wanted.size() / kSuspectsPerMillisecondOfRest);
  // If it has turned out to have exited, watchers are not told first that it is back.
  const bool is_cut_off = silent_coordinator != nullptr;
  if (is_cut_off) note_cut_off(silent_coordinator);
  for (const auto& [member, reason] : lost) on_lost_(member, reason);
  if (!is_cut_off) note_cut_off(nullptr);
  return lost.empty() ? next : now;
}

// A coordinator that is silent may be alive beyond a split in the network, where it evicts this side and goes
// on. So only its exit lets another take its place.
bool FailureDetector::must_wait_for(const MemberInfo& member) const {
  return context_.options().elastic && !context_.options().failover && is_senior(member, context_.self());
}

void FailureDetector::note_cut_off(const MemberInfo* coordinator) {
  if (!std::exchange(is_cut_off_, coordinator != nullptr) && is_cut_off_) {
    context_.logger().log(
        LogLevel::warning,
        "rank {} ({}), which coordinates the group, cannot be reached. This agent is out of the "
        "group until that one answers or rank 0 is restarted",
        coordinator->rank, coordinator->name);
  }
  context_.roster.set_cut_off(is_cut_off_, context_.rank);
}

// The next does not wait for this one to end, which takes long if its first packets were lost. But it may be
// the very handshakes that keep the member from answering, so each that is under way lengthens the pause.
void FailureDetector::dial(const MemberInfo& member, Suspect& suspect, core::Time now) {
  suspect.next_dial = now + longest_pause() * (1 << std::min(suspect.dials_under_way++, 3));
  context_.dialler.dial(
      *context_.roster.find(member.rank),
      [this, events = context_.events, engine = context_.rendezvous.engine,
       incarnation = member.incarnation](Dialled dialled) {
        if (dialled.result.connection) events->open(*engine, std::move(dialled.result));
        auto absence =
            dialled.is_absent ? std::optional("it has exited; " + describe(dialled.refusals)) : std::nullopt;
        events->post([this, incarnation, absence = std::move(absence)] { on_dialled(incarnation, absence); });
      });
}

// A link that has opened may be turned down at once, by a member that has yet to hear the news.
void FailureDetector::on_dialled(std::uint64_t incarnation, std::optional<std::string> absence) {
  const auto found = suspects_.find(incarnation);
  if (found == suspects_.end()) return;
  Suspect& suspect = found->second;
  suspect.dials_under_way = std::max(suspect.dials_under_way - 1, 0);
  suspect.absence = std::move(absence);
  suspect.next_dial = std::min(suspect.next_dial, core::after(suspect.backoff.next()));
}

Duration FailureDetector::longest_pause() const noexcept {
  return std::min<Duration>(context_.options().heartbeat_timeout / 2, 5s);
}

}  // namespace tensorcall::agents
