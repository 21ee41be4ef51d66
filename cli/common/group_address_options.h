// The part of a command line that names a running group.
#pragma once

#include <CLI/CLI.hpp>

#include "cli/common/group_address.h"

namespace tensorcall::cli {

// With several jobs to choose from, a command that `needs_group` fails, and any other goes on without one.
inline void add_target(CLI::App& command, Target& target, bool needs_group = true) {
  command.add_option("ADDRESS", target.address,
                     "The group's MASTER_ADDR:MASTER_PORT, or the path of its rendezvous file "
                     "(default: the job that `tensorcall run` has started here)");
  command.add_option("--group", target.group, "The group's name, if the program gave it one");
  command
      .add_option("--pid", target.process,
                  "A rank or a `tensorcall run` on this machine, to take the address and the token from")
      ->check(CLI::Range(1, 1 << 22));
  command.parse_complete_callback([&target, needs_group] {
    if (needs_group) return target.require_one_job();
    target.find_job();
  });
}

}  // namespace tensorcall::cli
