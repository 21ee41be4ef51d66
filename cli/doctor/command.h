// The command line of `tensorcall doctor`.
#pragma once

#include <memory>

#include <CLI/CLI.hpp>

#include "cli/common/group_address_options.h"
#include "cli/doctor/doctor.h"
#include "cli/doctor/transport_probe.h"

namespace tensorcall::cli {

// When the command runs, it leaves its exit status in `status`.
inline void add_doctor_command(CLI::App& app, int& status) {
  CLI::App* command = app.add_subcommand("doctor", "Check this machine, and a running group if one is named");
  const auto plan = std::make_shared<DoctorPlan>();
  add_target(*command, plan->target, /*needs_group=*/false);
  command->add_flag("--json", plan->json, "Print a JSON object");
  command->add_flag("--stacks", plan->stacks, "Show the Python stacks of waiting handlers and main threads");
  command->footer("The exit status is 1 if it finds a problem.");
  command->callback([plan, &status] { status = run_doctor(*plan) ? 0 : 1; });

  // The doctor's own, which --help does not show.
  CLI::App* helper = app.add_subcommand("probe")->group("");
  const auto probe = std::make_shared<Probe>();
  helper->add_option("TRANSPORT", probe->transport)->required();
  helper->add_option("GPU", probe->gpu);
  helper->callback([probe] { act_in_probe(*probe); });
}

}  // namespace tensorcall::cli
