#include "cli/inspection_commands.h"

#include <memory>

#include "cli/doctor/doctor.h"
#include "cli/doctor/transport_probe.h"
#include "cli/top/top.h"
#include "cli/trace/merge.h"

namespace tensorcall::cli {
namespace {

void add_target(CLI::App& command, Target& target) {
  command.add_option("ADDRESS", target.address,
                     "The group's MASTER_ADDR:MASTER_PORT, or the path of its rendezvous file");
  command
      .add_option("--pid", target.process, "A rank on this machine, to take the address and the token from")
      ->check(CLI::Range(1, 1 << 22));
}

void add_doctor(CLI::App& app, int& status) {
  CLI::App* command = app.add_subcommand("doctor", "Check this machine, and a running group if one is named");
  const auto plan = std::make_shared<DoctorPlan>();
  add_target(*command, plan->target);
  command->add_flag("--json", plan->json, "Print a JSON object");
  command->footer("The exit status is 1 if it finds a problem.");
  command->callback([plan, &status] { status = run_doctor(*plan) ? 0 : 1; });

  // The doctor's own, which --help does not show.
  CLI::App* helper = app.add_subcommand("probe")->group("");
  const auto probe = std::make_shared<Probe>();
  helper->add_option("TRANSPORT", probe->transport)->required();
  helper->add_option("GPU", probe->gpu);
  helper->callback([probe] { act_in_probe(*probe); });
}

void add_top(CLI::App& app) {
  CLI::App* command = app.add_subcommand("top", "Show a running group's calls, traffic and resources");
  const auto plan = std::make_shared<TopPlan>();
  add_target(*command, plan->target);
  command->add_option("--interval", plan->interval, "Seconds between screens")
      ->capture_default_str()
      ->check(CLI::Range(0.05, 3600.0));
  command->add_flag("--once", plan->once, "Print all rows once, and exit");
  command->add_flag("--json", plan->json, "Print one JSON object a line");
  command->footer("It needs the group's token: from TENSORCALL_TOKEN, the token file or --pid.");
  command->callback([plan] { run_top(*plan); });
}

void add_trace_command(CLI::App& app, const char* name, const char* purpose, void (*run)(const TracePlan&)) {
  CLI::App* command = app.add_subcommand(name, purpose);
  const auto plan = std::make_shared<TracePlan>();
  command
      ->add_option("DIR", plan->inputs,
                   "The folder that TENSORCALL_TRACE named, for its latest run; or ranks' files")
      ->required()
      ->check(CLI::ExistingPath);
  command->add_option("-o,--output", plan->output, "The file to write (default: one beside the traces)");
  command->callback([plan, run] { run(*plan); });
}

}  // namespace

void add_observing_commands(CLI::App& app, int& status) {
  add_doctor(app, status);
  add_top(app);
  add_trace_command(app, "merge", "Put the ranks' traces on one clock, in one file for Perfetto", run_merge);
  add_trace_command(app, "report", "Make a page of HTML from the ranks' traces", run_report);
}

}  // namespace tensorcall::cli
