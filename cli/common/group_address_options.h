// The part of a command line that names a running group.
#pragma once

#include <CLI/CLI.hpp>

#include "cli/common/group_address.h"

namespace tensorcall::cli {

inline void add_target(CLI::App& command, Target& target) {
  command.add_option("ADDRESS", target.address,
                     "The group's MASTER_ADDR:MASTER_PORT, or the path of its rendezvous file");
  command.add_option("--group", target.group, "The group's name, if the program gave it one");
  command
      .add_option("--pid", target.process, "A rank on this machine, to take the address and the token from")
      ->check(CLI::Range(1, 1 << 22));
}

}  // namespace tensorcall::cli
