#include "tests/simulation/scale.h"

#include <set>
#include <thread>

#include <fmt/core.h>

#include "agents/group.h"
#include "agents/membership/relay_link.h"
#include "tests/simulation/member.h"
#include "tests/simulation/stand_in.h"

namespace tensorcall::simulation {
namespace {

constexpr int kRanksThatDie = 8;
// Four heartbeats, with the default timeout.
constexpr Duration kIdleTime = 30s;
constexpr Duration kLongestPhase = 60s;

Scenario scenario_without_faults() {
  Scenario scenario(kernel::random(), Features().set(), Sabotage::none);
  scenario.longest_delay = 200us;
  scenario.slow_way_delay = {};
  scenario.holds_frames = false;
  scenario.window = SIZE_MAX;
  scenario.has_descriptors = false;
  // A TCP listener takes 128 connections in 20 ms, and leaves the rest in the kernel's queue.
  scenario.accept_interval = Duration(20ms) / 128;
  return scenario;
}

enum class Progress : std::uint8_t { starting, joining, leaving };

struct RealMember {
  const int rank;
  int process = 0;
  Host* host = nullptr;
  ProcessGroupAgent* agent = nullptr;
  bool has_joined = false;
  bool is_gone = false;
  // By what its watcher has heard.
  std::set<int> present;
};

// Nothing in it is ever destroyed, since dead processes never unwind.
class LargeGroup {
 public:
  explicit LargeGroup(const ScaleOptions& options) : options_(options) {
    std::set<int> real_ranks = {0};
    const int agents = std::min(options.agents, options.ranks);
    for (int i = 0; i < agents - 1; ++i) real_ranks.insert(1 + i * (options.ranks - 2) / (agents - 2));
    for (int rank = 0; rank < options.ranks; ++rank)
      real_ranks.contains(rank) ? void(real_.push_back({rank})) : void(stand_ins_.emplace_back(crowd_, rank));
  }

  int run() {
    fmt::print("{:<16}{:>12}{:>12}{:>14}{:>14}\n", "phase", "simulated s", "processor s", "bytes sent",
               "bytes read");
    for (RealMember& member : real_) start(member);
    await("starting", [&] { return std::ranges::all_of(real_, &RealMember::agent); });
    crowd_.successors_roster = &detail::Group::of(*real_[1].agent).roster();
    measure("join", [&] { join(); });
    if (options_.relays == Relays::working) {
      measure("idle", [] { kernel::sleep_for(kIdleTime); });
      if (!stand_ins_.empty()) measure("members_die", [&] { kill_some(); });
      coordinator_ = 1;
      measure("rank_0_dies", [&] { kill_rank_zero(); });
    }
    const int calls = call_by_name();
    measure("shutdown", [&] { shut_down(); });
    return calls;
  }

 private:
  Options agent_options(Host& host, int rank) const {
    Options options = options_for(host);
    options.rank = rank;
    options.elastic = options_.elastic;
    // The last rank calls the others, so it must be able to ask them to dial back.
    options.dial_only = options_.relays == Relays::few && rank % 4 > 0 && rank != options_.ranks - 1;
    if (!options.elastic) options.world_size = options_.ranks;
    return options;
  }

  template <class Condition>
  void await(const char* what, Condition holds) const {
    const Time deadline = kernel::now() + kLongestPhase + options_.join_interval * options_.ranks;
    for (; !holds(); kernel::sleep_for(1ms)) {
      if (kernel::now() > deadline) kernel::fail(fmt::format("hang: {} does not end", what));
    }
  }

  template <class Phase>
  void measure(const char* name, Phase phase) {
    const RealMember& coordinator = real_[coordinator_];
    const Time start = kernel::now();
    const Duration used = kernel::processor_time(coordinator.process);
    const Connection::Traffic before = coordinator.host->traffic;
    phase();
    const Connection::Traffic& after = coordinator.host->traffic;
    fmt::print("{:<16}{:>12.3f}{:>12.3f}{:>14}{:>14}\n", name, core::seconds(kernel::now() - start),
               core::seconds(kernel::processor_time(coordinator.process) - used), after.sent - before.sent,
               after.received - before.received);
    if (progress_ != Progress::leaving) check_members();
  }

  void start(RealMember& member) {
    std::thread([this, &member] {
      member.process = kernel::enter_new_process(fmt::format("rank {}", member.rank));
      member.host = new Host(network_, 0);
      try {
        live(member);
      } catch (const Error& error) {
        kernel::fail(fmt::format("membership: rank {} fails with {}", member.rank, error.what()));
      }
      member.is_gone = true;
    }).detach();
  }

  void live(RealMember& member) {
    ProcessGroupAgent agent(agent_options(*member.host, member.rank));
    agent.serve("rank", [&] { return member.rank; });
    agent.watch_members([&](const MemberChange& change) { on_change(member, change); });
    member.agent = &agent;
    while (progress_ < Progress::joining) kernel::wait(this, "the start");
    if (options_.join_interval != Duration()) kernel::sleep_for(options_.join_interval * member.rank);
    agent.join();
    member.has_joined = true;
    while (progress_ < Progress::leaving) kernel::wait(this, "the end");
    agent.shutdown();
  }

  void on_change(RealMember& member, const MemberChange& change) {
    const int rank = change.member.rank;
    const bool is_right =
        change.kind == MemberChange::Kind::joined
            ? member.present.insert(rank).second
            : member.present.erase(rank) == 1 && (progress_ == Progress::leaving || is_dead(rank));
    if (!is_right)
      kernel::fail(fmt::format("membership: rank {} hears false news of rank {}", member.rank, rank));
  }

  bool is_dead(int rank) const {
    if (rank == 0) return real_[0].is_gone;
    const auto rank_of = [](const StandIn& each) { return each.member().rank; };
    const auto found = std::ranges::lower_bound(stand_ins_, rank, {}, rank_of);
    return found != stand_ins_.end() && rank_of(*found) == rank && found->is_dead();
  }

  // Whether every live member follows the coordinator, and has heard of every death.
  bool agrees() const {
    const std::size_t dead = std::ranges::count_if(stand_ins_, &StandIn::is_dead) + (is_dead(0) ? 1 : 0);
    const auto real_one_agrees = [&](const RealMember& each) {
      return each.is_gone || (each.has_joined && each.present.size() == options_.ranks - dead);
    };
    const auto stand_in_agrees = [&](const StandIn& each) {
      const bool is_current = coordinator_ != 0 || each.roster_version() == crowd_.latest_version;
      return each.is_dead() ||
             (each.admitted_by() == coordinator_ && each.departures_heard() == dead && is_current);
    };
    return std::ranges::all_of(real_, real_one_agrees) && std::ranges::all_of(stand_ins_, stand_in_agrees);
  }

  void check_members() const {
    for (const RealMember& member : real_) {
      if (member.is_gone) continue;
      const std::vector<Member> members = member.agent->members();
      for (const StandIn& each : stand_ins_) {
        const auto found = std::ranges::lower_bound(members, each.member().rank, {}, &Member::rank);
        if ((found != members.end() && *found == each.member()) == each.is_dead())
          kernel::fail(
              fmt::format("membership: rank {} is wrong about rank {}", member.rank, each.member().rank));
      }
    }
  }

  void enter(Progress progress) {
    progress_ = progress;
    kernel::wake(this);
  }

  void join() {
    if (options_.elastic && options_.relays == Relays::silent && options_.join_interval != Duration())
      order_dials_back();
    enter(Progress::joining);
    for (StandIn& each : stand_ins_) each.join(options_.join_interval * each.member().rank);
    await("the join", [&] { return agrees() && crowd_.dials_back == crowd_.asked_to_dial.size(); });
  }

  // The last stand-in asks the agents that have come before it, whose relays are silent.
  void order_dials_back() {
    if (stand_ins_.size() < agents::kLargestUnrelayedGroup) return;
    crowd_.asks_to_be_dialled = stand_ins_.back().member().rank;
    for (const RealMember& member : real_) {
      if (member.rank < crowd_.asks_to_be_dialled) crowd_.asked_to_dial.push_back(member.rank);
    }
  }

  void kill_some() {
    for (std::size_t i = 0; i < std::min<std::size_t>(kRanksThatDie, stand_ins_.size()); ++i)
      stand_ins_[i].die();
    await("the news of the deaths", [&] { return agrees(); });
  }

  void kill_rank_zero() {
    real_[0].is_gone = true;
    kernel::freeze(real_[0].process, kNever);
    network_.close_all_of(*real_[0].host);
    await("the change of coordinator", [&] { return agrees(); });
  }

  // The last rank calls each real one. Returns how many calls it has made.
  int call_by_name() {
    int calls = 0;
    for (const RealMember& callee : real_) {
      if (callee.is_gone) continue;
      ++calls;
      if (real_.back().agent->call<int>(fmt::format("worker{}", callee.rank), "rank") != callee.rank)
        kernel::fail(fmt::format("wrong result: a call of rank {} has reached another", callee.rank));
    }
    return calls;
  }

  // In an elastic group the stand-ins go first, since they know of no coordinator after rank 1.
  void shut_down() {
    const auto is_over = [](const StandIn& each) { return each.is_dead() || each.has_shut_down(); };
    progress_ = Progress::leaving;
    for (StandIn& each : stand_ins_) {
      if (!each.is_dead()) each.shut_down();
    }
    if (options_.elastic)
      await("leaving", [&] { return real_[coordinator_].present.size() <= real_.size(); });
    enter(Progress::leaving);
    await("the shutdown", [&] {
      return std::ranges::all_of(real_, &RealMember::is_gone) && std::ranges::all_of(stand_ins_, is_over);
    });
  }

  const ScaleOptions options_;
  const Scenario scenario_ = scenario_without_faults();
  History history_;
  Network network_{scenario_, history_};
  // This network has no partitions, so the hosts need no ranks of their own.
  Host crowds_host_{network_, 0};
  Crowd crowd_{crowds_host_, agent_options(crowds_host_, -1), options_.relays};
  // Both are in the order of their ranks.
  std::deque<RealMember> real_;
  std::deque<StandIn> stand_ins_;
  int coordinator_ = 0;
  Progress progress_ = Progress::starting;
};

}  // namespace

RunSummary run_at_scale(std::uint64_t seed, const ScaleOptions& options, bool verbose) {
  kernel::start(seed, kTimeLimit, verbose);
  kernel::preempt_seldom();
  static auto* const kGroup = new LargeGroup(options);
  const int calls = kGroup->run();
  return {kernel::schedule_hash(), calls, kernel::now()};
}

}  // namespace tensorcall::simulation
