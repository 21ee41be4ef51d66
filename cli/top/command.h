// The command line of `tensorcall top`.
#pragma once

#include <memory>

#include <CLI/CLI.hpp>

#include "cli/common/group_address_options.h"
#include "cli/top/top.h"

namespace tensorcall::cli {

inline void add_top_command(CLI::App& app) {
  CLI::App* command = app.add_subcommand("top", "Show a running group's calls, traffic and resources");
  const auto plan = std::make_shared<TopPlan>();
  add_target(*command, plan->target);
  command->add_option("--interval", plan->interval, "Seconds between screens")
      ->capture_default_str()
      ->check(CLI::Range(0.05, 3600.0));
  command->add_flag("--once", plan->once, "Print all rows once, and exit");
  command->add_flag("--json", plan->json, "Print one JSON object a line");
  command->add_flag("--stacks", plan->stacks, "Show the Python stacks of waiting handlers and main threads");
  command->footer("It needs the group's token: from TENSORCALL_TOKEN, the token file or --pid.");
  command->callback([plan] { run_top(*plan); });
}

}  // namespace tensorcall::cli
