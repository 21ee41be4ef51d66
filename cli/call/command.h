// The command line of `tensorcall call`.
#pragma once

#include <memory>
#include <utility>

#include <CLI/CLI.hpp>

#include "cli/call/call.h"
#include "cli/common/group_address_options.h"

namespace tensorcall::cli {

inline void add_call_command(CLI::App& app) {
  CLI::App* command = app.add_subcommand("call", "Call a function on a member of a running group");
  const auto plan = std::make_shared<CallPlan>();
  add_target(*command, plan->target);
  command->add_option("PEER", plan->peer, "The member's rank or name (required)");
  command->add_option("FUNCTION", plan->function, "The name by which it is served (required)");
  // As values of an option, CLI11 would split a JSON list at its commas.
  command->allow_extras();
  command->add_option("--job-id", plan->job_id, "Chooses among jobs that share a MASTER_PORT");
  command->add_flag("--stream", plan->is_stream, "The function is a generator: print each item as it comes");
  command->add_option("--timeout", plan->timeout, "Seconds until the deadline")
      ->check(CLI::Range(0.001, 1e9));
  command->footer(
      "The function's arguments follow, each as JSON. With an ADDRESS, it needs the group's token: from "
      "TENSORCALL_TOKEN, the token file or --pid.");
  command->callback([plan, command] {
    if (command->count("PEER") == 0) throw CLI::RequiredError("FUNCTION");
    plan->arguments = command->remaining();
    if (command->count("FUNCTION") == 0 || is_json(plan->function)) {
      // There is no ADDRESS, so each word belongs one place further on.
      if (command->count("FUNCTION") != 0) plan->arguments.insert(plan->arguments.begin(), plan->function);
      plan->function = std::exchange(plan->peer, std::exchange(plan->target.address, {}));
      plan->target.require_one_job(plan->job_id);
    }
    run_call(*plan);
  });
}

}  // namespace tensorcall::cli
