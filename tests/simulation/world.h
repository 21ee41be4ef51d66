// What all parts of one run share. Nothing in it is ever destroyed, since dead processes never unwind.
#pragma once

#include <deque>

#include <tensorcall/agent.h>

#include "tests/simulation/history.h"
#include "tests/simulation/ledger.h"
#include "tests/simulation/network.h"
#include "tests/simulation/scenario.h"

namespace tensorcall::simulation {

struct World;

// One simulated process. A rank that is restarted has several in turn.
struct Process {
  enum class Stage : std::uint8_t { joining, working, settling, leaving, gone };

  bool is_dead() const { return host != nullptr && kernel::frozen_until(id) == kNever; }

  World& world;
  const int rank;
  int id = 0;
  Host* host = nullptr;
  ProcessGroupAgent* agent = nullptr;
  Stage stage = Stage::joining;
  int collectives_made = 0;
};

struct World {
  // Waits for a condition of the simulation's own, and returns false if the deadline comes first.
  template <class Condition>
  static bool await(Condition holds, Time deadline = kNever) {
    for (Duration pause = 1ms; !holds(); pause = std::min<Duration>(2 * pause, 100ms)) {
      if (kernel::now() >= deadline) return false;
      kernel::sleep_for(pause);
    }
    return true;
  }

  // Whether every live process of a rank below `ranks` has got that far.
  bool have_reached(Process::Stage stage, int ranks = INT32_MAX) const {
    return std::ranges::all_of(processes, [&](const Process& each) {
      return each.rank >= ranks || each.is_dead() || each.stage >= stage;
    });
  }

  const Scenario scenario;
  History history;
  Network network{scenario, history};
  Ledger ledger{scenario, history};
  std::deque<Process> processes;
  bool has_settled = false;
};

}  // namespace tensorcall::simulation
