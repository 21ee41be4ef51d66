#include "tests/simulation/faults.h"

#include <fmt/core.h>

#include "tests/simulation/member.h"

namespace tensorcall::simulation {
namespace {

// A silence no longer than this must fail no call, even if all of a run's faults come in a row.
constexpr Duration kHarmlessSilence = kHeartbeatTimeout / 8;

// The manual gives an owner about two seconds to give up what a dead member held or had promised.
constexpr Duration kTimeToGiveUpReferences = 2s;

// Silences the ranks of `side` for a while, with `begin`, and waits until that is over.
template <class Begin>
void silence(World& world, const std::string& what, Ranks side, Begin begin) {
  const Duration length = kernel::random().up_to(
      kernel::random().pick<Duration>({kHarmlessSilence, 2 * kHeartbeatTimeout, 4 * kHeartbeatTimeout}));
  const Time end = kernel::now() + length;
  kernel::trace(fmt::format("{} for {} ms", what, length / 1ms));
  if (length > kHarmlessSilence)
    world.history.separate(History::Cause::fault, side, ~side, end + kRecoveryTime);
  world.history.on_fault(length > kHarmlessSilence ? end + kRecoveryTime : end);
  begin(end);
  kernel::sleep_until(end);
}

void reset(World& world, int one, int other) {
  kernel::trace(fmt::format("resets connections between ranks {} and {}", one, other));
  world.history.separate(History::Cause::fault, only(one), only(other), kernel::now() + 100ms);
  world.history.on_fault(kernel::now() + kRecoveryTime);
  world.network.reset(one, other);
}

void kill(World& world, const Process& victim) {
  kernel::trace(fmt::format("kills rank {}", victim.rank));
  world.history.separate(History::Cause::fault, only(victim.rank), kAllRanks, kNever);
  world.history.on_fault(kernel::now() + kTimeToGiveUpReferences);
  world.history.unblock_handlers(victim.rank);
  kernel::freeze(victim.id, kNever);
  world.network.close_all_of(*victim.host);
  if (world.scenario.has(Feature::elastic) && kernel::random().one_in(2))
    start_member(world, victim.rank, kernel::now() + kernel::random().up_to(1s), nullptr);
}

void inject_one(World& world) {
  Random& random = kernel::random();
  const Feature kind = random.pick({Feature::resets, Feature::partitions, Feature::freezes, Feature::deaths});
  const Process& victim = world.processes[random.below(world.processes.size())];
  const int ranks = world.scenario.ranks;
  if (!world.scenario.has(kind) || victim.host == nullptr || victim.is_dead()) return;
  if (kind == Feature::resets) {
    reset(world, victim.rank, (victim.rank + 1 + random.below(ranks - 1)) % ranks);
  } else if (kind == Feature::partitions) {
    const Ranks side = 1 + random.below(only(ranks) - 2);
    silence(world, fmt::format("cuts off the ranks {:#b}", side), side,
            [&](Time end) { world.network.partition(side, end); });
  } else if (kind == Feature::freezes) {
    silence(world, fmt::format("freezes rank {}", victim.rank), only(victim.rank),
            [&](Time end) { kernel::freeze(victim.id, end); });
  } else {
    kill(world, victim);
  }
}

}  // namespace

void inject_faults(World& world) {
  for (int i = 0; i < world.scenario.faults; ++i) {
    kernel::sleep_for(kernel::random().up_to(kernel::random().pick<Duration>({10ms, 100ms, 1s})));
    inject_one(world);
  }
}

}  // namespace tensorcall::simulation
