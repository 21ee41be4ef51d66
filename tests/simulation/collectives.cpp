#include "tests/simulation/collectives.h"

#include <algorithm>
#include <numeric>

#include <fmt/core.h>

namespace tensorcall::simulation {

CollectiveRounds::CollectiveRounds(World& world) : world_(world), ranks_(world.scenario.founders) {
  std::iota(ranks_.begin(), ranks_.end(), 0);
  const Scenario& scenario = world.scenario;
  if (!scenario.has(Feature::collectives)) return;
  Random& random = kernel::random();
  for (int count = 1 + random.below(6); count > 0; --count) {
    Round& round = rounds_.emplace_back(Round{random.pick({Kind::barrier, Kind::broadcast, Kind::all_gather}),
                                              random.below(ranks_.size()), random.pick({8, 3000, 70'000})});
    round.attendance.resize(ranks_.size());
    if (scenario.has(Feature::blocked_handlers) && scenario.has(Feature::few_handlers) &&
        random.one_in(scenario.faults != 0 ? 2 : 4))
      round.blocked_rank = random.below(ranks_.size());
  }
  if ((scenario.has(Feature::late_ranks) && random.one_in(3)) || scenario.sabotage == Sabotage::late_rank) {
    Round& round = rounds_[random.below(rounds_.size())];
    round.late_rank = random.below(ranks_.size());
  }
}

// The handler blocks outside the library, so it keeps its place.
void CollectiveRounds::serve_blocker(Process& process) {
  process.agent->serve("block", [&process](int number) {
    while (process.collectives_made <= number) kernel::wait(&process.collectives_made, "a collective");
  });
}

void CollectiveRounds::take_part(Process& process) {
  if (process.rank >= std::ssize(ranks_) || rounds_.empty()) return;
  const auto knows_all = [&] {
    const std::vector<Member> members = process.agent->members();
    return std::ranges::includes(members, ranks_, {}, &Member::rank);
  };
  if (!World::await([&] { return knows_all() || world_.history.has_had_faults(); }, kernel::now() + 10s))
    kernel::fail(fmt::format("membership: rank {} has not heard of all founders", process.rank));
  // It cannot name a rank that it has not heard of.
  if (!knows_all()) return;
  for (int number = 0; number < std::ssize(rounds_); ++number) {
    arrive(process, number);
    make(process, number);
    world_.history.unblock_handlers(process.rank);
    ++process.collectives_made;
    kernel::wake(&process.collectives_made);
  }
}

void CollectiveRounds::check_errors() const {
  for (int number = 0; number < std::ssize(rounds_); ++number) {
    const Round& round = rounds_[number];
    // A barrier's root is its lowest rank.
    const int root = round.kind == Kind::barrier ? 0 : round.root;
    check_blame(world_.history, number, round.attendance,
                round.kind == Kind::all_gather ? std::nullopt : std::optional(root));
  }
}

// With faults, longer pauses keep the other ranks in the collective while those strike.
void CollectiveRounds::arrive(Process& process, int number) {
  Round& round = rounds_[number];
  Random& random = kernel::random();
  const Time before = kernel::now();
  const Duration pause = random.up_to(world_.scenario.faults != 0 && random.one_in(8) ? 1s : 30ms);
  kernel::sleep_for(round.late_rank == process.rank ? kCollectiveTimeout * 3 / 2 : pause);
  if (round.blocked_rank == process.rank) {
    world_.history.block_handlers(process.rank);
    for (int i = 0; i < world_.scenario.max_running_handlers; ++i)
      process.agent->call_async<void>(process.rank, "block", number);
  }
  round.attendance[process.rank].span.begin =
      world_.scenario.sabotage == Sabotage::late_rank ? before : kernel::now();
}

void CollectiveRounds::make(Process& process, int number) {
  using enum Attendance::Failure;
  Round& round = rounds_[number];
  Attendance& own = round.attendance[process.rank];
  const std::string what = fmt::format("collective {} of rank {}", number, process.rank);
  kernel::trace(fmt::format("begins {}, of kind {} with root {}, blocked rank {} and late rank {}", what,
                            static_cast<int>(round.kind), round.root, round.blocked_rank, round.late_rank));
  const Time deadline = kernel::now() + kCollectiveTimeout;
  try {
    if (!gives_right_values(process, number)) kernel::fail("wrong result: " + what + " has other values");
    if (std::ranges::any_of(round.attendance,
                            [](const Attendance& each) { return each.span.begin == kNever; }))
      kernel::fail("early: " + what + " returns before all have come");
    kernel::trace("ends " + what);
  } catch (const Error& error) {
    kernel::trace(fmt::format("{} ends with {}", what, error.what()));
    own.message = error.what();
    if (dynamic_cast<const TimeoutError*>(&error) != nullptr) own.failure = timeout;
    if (dynamic_cast<const PeerLostError*>(&error) != nullptr) own.failure = peer_lost;
    // Each rank counts from zero again once it hears of a restart, so two may disagree on which round this
    // is.
    if (std::ssize(world_.processes) > world_.scenario.ranks &&
        (own.failure != none || own.message.find(" is in a ") != std::string::npos))
      own.failure = after_restart;
    if (own.failure == none || (round.late_rank < 0 && !world_.history.has_had_faults()))
      kernel::fail(fmt::format("failed collective: {} ends with {}", what, error.what()));
  }
  own.span.end = kernel::now();
  // At its deadline, a rank asks the root who is missing, and a silent root gets half a second to answer.
  const bool has_silent_root =
      world_.history.was_unreachable(round.root, only(process.rank), {deadline, kernel::now()});
  if (kernel::now() >
      std::max(deadline, kernel::frozen_until(process.id)) + (has_silent_root ? 600ms : 100ms))
    kernel::fail("late: " + what + " ends after its deadline");
}

bool CollectiveRounds::gives_right_values(Process& process, int number) const {
  const Round& round = rounds_[number];
  const Caller caller = process.agent->with_options({.timeout = kCollectiveTimeout});
  const auto id_of = [&](int rank) { return number * 100 + rank; };
  const Tensor own = payload(id_of(process.rank), round.bytes);
  if (round.kind == Kind::barrier) {
    caller.barrier(ranks_);
    return true;
  }
  if (round.kind == Kind::broadcast)
    return is_payload(caller.broadcast(own, round.root, ranks_), id_of(round.root), round.bytes);
  return std::ranges::equal(caller.all_gather(own, ranks_), ranks_, [&](const Tensor& value, int rank) {
    return is_payload(value, id_of(rank), round.bytes);
  });
}

}  // namespace tensorcall::simulation
