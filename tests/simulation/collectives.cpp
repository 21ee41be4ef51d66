#include "tests/simulation/collectives.h"

#include <memory>
#include <numeric>

#include <fmt/core.h>

namespace tensorcall::simulation {
namespace {

// This is longer than all of a run's work.
constexpr Duration kCollectiveTimeout = 4s;

}  // namespace

CollectiveRounds::CollectiveRounds(World& world) : world_(world), ranks_(world.scenario.founders) {
  std::iota(ranks_.begin(), ranks_.end(), 0);
  const Scenario& scenario = world.scenario;
  if (!scenario.has(Feature::collectives)) return;
  Random& random = kernel::random();
  for (int count = 1 + random.below(6); count > 0; --count) {
    Round& round = rounds_.emplace_back(Round{random.pick({Kind::barrier, Kind::broadcast, Kind::all_gather}),
                                              random.below(ranks_.size()), random.pick({8, 3000, 70'000})});
    if (scenario.has(Feature::blocked_handlers) && scenario.has(Feature::few_handlers) && random.one_in(4))
      round.blocked_rank = random.below(ranks_.size());
  }
  if (scenario.has(Feature::late_ranks) && random.one_in(3)) {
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
  for (int number = 0; number < std::ssize(rounds_); ++number) {
    const Round& round = rounds_[number];
    // The others' blocked handlers hold calls up until this rank comes.
    world_.history.work_for(round.late_rank == process.rank ? kCollectiveTimeout * 3 / 2
                                                            : kernel::random().up_to(30ms));
    const bool blocks =
        round.blocked_rank == process.rank && round.late_rank < 0 && world_.scenario.faults == 0;
    for (int i = 0; blocks && i < world_.scenario.max_running_handlers; ++i)
      process.agent->call_async<void>(process.rank, "block", number);
    make(process, number);
    ++process.collectives_made;
    kernel::wake(&process.collectives_made);
  }
}

void CollectiveRounds::make(Process& process, int number) {
  Round& round = rounds_[number];
  const std::string what = fmt::format("collective {} of rank {}", number, process.rank);
  kernel::trace(fmt::format("begins {}, of kind {} with root {}, blocked rank {} and late rank {}", what,
                            static_cast<int>(round.kind), round.root, round.blocked_rank, round.late_rank));
  ++round.arrivals;
  const Time deadline = kernel::now() + kCollectiveTimeout;
  try {
    if (!gives_right_values(process, number)) kernel::fail("wrong result: " + what + " has other values");
    if (round.arrivals != std::ssize(ranks_))
      kernel::fail("early: " + what + " returns before all have come");
    kernel::trace("ends " + what);
  } catch (const Error& error) {
    kernel::trace(fmt::format("{} ends with {}", what, error.what()));
    if (round.late_rank < 0 && !world_.history.has_had_faults())
      kernel::fail(fmt::format("failed collective: {} ends with {}", what, error.what()));
  }
  if (kernel::now() > std::max(deadline, kernel::frozen_until(process.id)) + 100ms)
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
