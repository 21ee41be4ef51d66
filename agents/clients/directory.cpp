#include "agents/clients/directory.h"

#include <set>
#include <thread>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <tensorcall/detail/backoff.h>

#include "agents/membership/event_queue.h"
#include "agents/monitoring/status_server.h"
#include "core/os/interruption.h"
#include "core/trace/text.h"

namespace tensorcall::agents {

using namespace std::chrono_literals;

Directory::Directory(std::shared_ptr<rpc::Engine> engine, Roster& roster)
    : roster_(roster), status_(std::move(engine), kAskForRoster) {}

// The group may still be starting.
wire::Report Directory::find_group(const Options& options, Authenticator& authenticator, Transport& tcp) {
  const core::Time deadline = core::after(options.join_timeout);
  StatusProbes::Found found;
  for (detail::Backoff backoff(10ms, 250ms); found.groups.empty();
       std::this_thread::sleep_for(backoff.next())) {
    const auto gives_up = [&] { return core::Clock::now() >= deadline || core::Interruption::requested(); };
    try {
      found = status_.find_groups(options, authenticator, tcp);
    } catch (const JoinError&) {
      if (gives_up()) throw;
    }
    if (!found.groups.empty()) break;
    if (found.is_final || gives_up())
      throw JoinError("cannot connect to " + describe_search(options, found.refusal));
  }
  if (found.groups.size() > 1) {
    std::vector<std::string> ids;
    for (const wire::Report& each : found.groups) ids.push_back(core::escaped_name(each.job_id));
    throw JoinError("cannot connect to " +
                    describe_search(options, fmt::format("several answer. Give the job_id of one, of '{}'",
                                                         fmt::join(ids, "', '"))));
  }
  home_ = found.home;
  return found.groups.front();
}

void Directory::follow(const wire::Report& report, std::shared_ptr<PeerLinks> peers, Dialler dialler) {
  const std::lock_guard lock(mutex_);
  peers_ = std::move(peers);
  dialler_.emplace(std::move(dialler));
  roster_.set_home(home_);
  apply(report);
}

void Directory::tick() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || !peers_) return;
  take_answer(Duration::zero());
  ask();
}

void Directory::refresh() {
  constexpr Duration kLongestWait = 2s;
  const std::lock_guard lock(mutex_);
  const core::Time deadline = core::after(kLongestWait);
  // An answer that is under way may be older than what the caller knows.
  take_answer(kLongestWait / 2);
  for (std::size_t tries = roster_.present().size(); tries != 0 && core::Clock::now() < deadline; --tries) {
    ask();
    if (take_answer(std::min<Duration>(deadline - core::Clock::now(), kLongestWait / 2))) return;
  }
}

void Directory::ask() {
  if (const std::optional<MemberInfo> member = roster_.find(informant_))
    status_.ask(probe_, *member, *dialler_);
}

// Without one, it turns to the next member.
bool Directory::take_answer(Duration timeout) {
  const StatusProbes::Probe seen = status_.await({probe_}, timeout).front();
  if (seen.report) apply(*seen.report);
  if (seen.report || (seen.is_settled() && seen.failure.empty() &&
                      roster_.find(informant_).value_or(MemberInfo()).can_be_dialled()))
    return seen.report.has_value();
  if (seen.link) seen.link->close("the client asks another member");
  probe_ = std::make_shared<StatusProbes::Probe>();
  const std::vector<Member> present = roster_.present();
  const auto next = std::ranges::upper_bound(present, informant_, {}, &Member::rank);
  if (!present.empty()) informant_ = (next != present.end() ? *next : present.front()).rank;
  return false;
}

void Directory::apply(const wire::Report& report) {
  const auto list = [&](const MemberInfo& info) {
    roster_.set(info, [&] { peers_->on_member_change(*roster_.find(info.rank)); });
  };
  std::set<int> listed;
  for (const wire::Member& member : report.members) {
    const MemberInfo info = from_wire(member);
    const MemberInfo* known = roster_.at(info.rank);
    listed.insert(info.rank);
    if (known == nullptr || !known->is_present() || known->incarnation != info.incarnation) list(info);
  }
  for (const Member& member : roster_.present()) {
    if (listed.contains(member.rank)) continue;
    MemberInfo gone = *roster_.at(member.rank);
    gone.state = MemberState::left;
    list(gone);
  }
}

}  // namespace tensorcall::agents
