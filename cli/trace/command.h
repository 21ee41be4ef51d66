// The command lines of `tensorcall merge` and `tensorcall report`.
#pragma once

#include <memory>

#include <CLI/CLI.hpp>

#include "cli/trace/merge.h"

namespace tensorcall::cli {

inline void add_trace_command(CLI::App& app, const char* name, const char* purpose,
                              void (*run)(const TracePlan&)) {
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

inline void add_trace_commands(CLI::App& app) {
  add_trace_command(app, "merge", "Put the ranks' traces on one clock, in one file for Perfetto", run_merge);
  add_trace_command(app, "report", "Make a page of HTML from the ranks' traces", run_report);
}

}  // namespace tensorcall::cli
