#include "tests/simulation/run.h"

#include <functional>

#include <fmt/core.h>

#include "tests/simulation/faults.h"
#include "tests/simulation/member.h"

namespace tensorcall::simulation {
namespace {

// Once no call is under way, nobody holds a reference.
void check_values_are_freed(World& world) {
  World::await([&] { return world.have_reached(Process::Stage::settling) && !world.ledger.is_busy(); });
  const Time deadline = kernel::now() + (world.history.has_had_faults() ? 10s : 1s);
  for (const Process& process : world.processes) {
    if (process.is_dead() || process.stage != Process::Stage::settling) continue;
    const auto kept = [&] { return process.agent->stats().kept_values; };
    if (!World::await([&] { return kept() == 0; }, deadline))
      kernel::fail(fmt::format("leak: rank {} keeps {} values that nobody refers to", process.rank, kept()));
  }
}

}  // namespace

RunSummary run(std::uint64_t seed, const RunOptions& options) {
  kernel::start(seed, kTimeLimit, options.verbose);
  World& world = *new World{Scenario(kernel::random(), options.without, options.sabotage)};
  const Scenario& scenario = world.scenario;
  kernel::trace(scenario.describe());
  kernel::watch_jumps(std::bind_front(&History::on_jump, &world.history));
  auto* const collectives = new CollectiveRounds(world);
  for (int rank = 0; rank < scenario.ranks; ++rank) {
    // An elastic group's rank 0 gives out no ranks for its first second.
    const Duration latest = rank < scenario.founders ? 20ms : 1500ms;
    start_member(world, rank, kernel::random().up_to(latest), collectives);
  }
  World::await([&] { return world.have_reached(Process::Stage::working, scenario.founders); });
  inject_faults(world);
  if (scenario.settles) check_values_are_freed(world);
  world.has_settled = true;
  World::await([&] { return world.have_reached(Process::Stage::gone); });
  world.ledger.check_nothing_is_left();
  collectives->check_errors();
  return {kernel::schedule_hash(), world.ledger.count(), kernel::now()};
}

}  // namespace tensorcall::simulation
