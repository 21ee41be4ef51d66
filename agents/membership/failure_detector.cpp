#include "agents/membership/failure_detector.h"

#include <fmt/core.h>

namespace tensorcall::agents {

using namespace std::chrono_literals;

constexpr Duration kLongestWaitForADial = 30s;

core::Time Pursuit::step(const std::vector<const Listing*>& wanted, const std::set<std::uint64_t>& linked) {
  const Options& options = seat_.options();
  const core::Time now = core::Clock::now();
  core::Time next = core::kNever;
  std::map<std::uint64_t, Quarry> before = std::exchange(quarries_, {});
  std::vector<std::pair<Listing, std::string>> lost;
  const Listing* silent_coordinator = nullptr;
  for (const Listing* member : wanted) {
    auto known = before.extract(member->incarnation);
    Quarry& quarry = quarries_[member->incarnation] =
        known ? std::move(known.mapped()) : Quarry{now, now, 10ms};
    const std::optional<std::string> absence = std::exchange(quarry.absence, {});
    // One that cannot be dialled comes by itself at once, if it is alive.
    const Duration patience =
        member->can_be_dialled()
            ? *options.eviction_timeout
            : std::min({*options.eviction_timeout, options.heartbeat_timeout, kLongestWaitForADial});
    const core::Time give_up = member->is_present() ? core::after(patience, quarry.since) : core::kNever;
    const bool has_link = linked.contains(member->incarnation);
    if (member->is_present() && absence && !has_link) {
      lost.emplace_back(*member, *absence);
    } else if (now >= give_up && must_wait_for(*member)) {
      silent_coordinator = member;
    } else if (now >= give_up) {
      lost.emplace_back(*member, fmt::format("it has been unreachable for {:g} s", core::seconds(patience)));
    }
    if (now < give_up) next = std::min(next, give_up);
    if (has_link || member->endpoints.empty()) continue;
    if (now >= quarry.next_dial) dial(*member, quarry, now);
    next = std::min(next, quarry.next_dial);
  }
  // If it has turned out to have exited, watchers are not told first that it is back.
  const bool is_cut_off = silent_coordinator != nullptr;
  if (is_cut_off) note_cut_off(silent_coordinator);
  for (const auto& [member, reason] : lost) on_lost_(member, reason);
  if (!is_cut_off) note_cut_off(nullptr);
  return lost.empty() ? next : now;
}

// A coordinator that is silent may be alive beyond a split in the network, where it evicts this side and goes
// on. So only its exit lets another take its place.
bool Pursuit::must_wait_for(const Listing& member) const {
  return seat_.options().elastic && !seat_.options().failover && is_senior(member, seat_.self());
}

void Pursuit::note_cut_off(const Listing* coordinator) {
  if (!std::exchange(is_cut_off_, coordinator != nullptr) && is_cut_off_) {
    seat_.logger().log(
        LogLevel::warning,
        "rank {} ({}), which coordinates the group, cannot be reached. This agent is out of the "
        "group until that one answers or rank 0 is restarted",
        coordinator->rank, coordinator->name);
  }
  seat_.roster.set_cut_off(is_cut_off_, seat_.rank);
}

// The next does not wait for this one to end, which takes long if its first packets were lost. But it may be
// the very handshakes that keep the member from answering, so each that is under way lengthens the pause.
void Pursuit::dial(const Listing& member, Quarry& quarry, core::Time now) {
  quarry.next_dial = now + longest_pause() * (1 << std::min(quarry.dials_under_way++, 3));
  seat_.dialler.dial(*seat_.roster.find(member.rank), [this, mailbox = seat_.mailbox,
                                                       engine = seat_.meeting.engine,
                                                       incarnation = member.incarnation](Dialled dialled) {
    if (dialled.admission.connection) mailbox->open(*engine, std::move(dialled.admission));
    auto absence =
        dialled.is_absent ? std::optional("it has exited; " + describe(dialled.refusals)) : std::nullopt;
    mailbox->post([this, incarnation, absence = std::move(absence)] { on_dialled(incarnation, absence); });
  });
}

// A link that has opened may be turned down at once, by a member that has yet to hear the news.
void Pursuit::on_dialled(std::uint64_t incarnation, std::optional<std::string> absence) {
  const auto found = quarries_.find(incarnation);
  if (found == quarries_.end()) return;
  Quarry& quarry = found->second;
  quarry.dials_under_way = std::max(quarry.dials_under_way - 1, 0);
  quarry.absence = std::move(absence);
  quarry.next_dial = std::min(quarry.next_dial, core::after(quarry.pause));
  quarry.pause = std::min(2 * quarry.pause, longest_pause());
}

Duration Pursuit::longest_pause() const noexcept {
  return std::min<Duration>(seat_.options().heartbeat_timeout / 2, 5s);
}

}  // namespace tensorcall::agents
