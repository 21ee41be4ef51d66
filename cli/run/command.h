// The command line of `tensorcall run`.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include <CLI/CLI.hpp>

#include <tensorcall/options.h>

#include "cli/run/launch.h"

namespace tensorcall::cli {

class RunCommand {
 public:
  // Adds the subcommand to `app`. When it runs, it leaves the job's status in `status`.
  RunCommand(CLI::App& app, int& status)
      : command_(app.add_subcommand("run", "Start N ranks on this machine")) {
    job_.command.resize(1);
    command_->add_option("-n,--ranks", job_.ranks, "How many ranks to start")
        ->required()
        ->check(CLI::Range(1, 4096));
    command_->add_option("--port", job_.port, "MASTER_PORT (default: the environment's, or else a free one)")
        ->check(CLI::Range(1, 65535));
    command_->add_flag("-l,--label", job_.label, "Start each line of output with its rank");
    command_->add_flag("--elastic", job_.elastic,
                       "The ranks form an elastic group: sets TENSORCALL_ELASTIC=1");
    command_
        ->add_option("--max-restarts", job_.max_restarts,
                     "How often each rank of an elastic group is started again after it has failed")
        ->check(CLI::Range(0, 1'000'000));
    // For the doctor's probes, so --help does not show it.
    const CLI::Option* unlisted = command_->add_flag("--unlisted")->group("");
    command_
        ->add_option_function<std::string>(
            "PROGRAM", [this](const std::string& program) { job_.command.front() = program; },
            "What each rank runs. All that follows is passed to it")
        ->required();
    command_->footer(
        "Each rank gets RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE, MASTER_ADDR, MASTER_PORT,\n"
        "TENSORCALL_JOB_ID, TENSORCALL_TOKEN and TENSORCALL_RESTART_COUNT. When a rank fails and is not\n"
        "restarted, or on Ctrl-C, all are stopped and that status is returned.");
    command_->callback([this, &status, unlisted] {
      if (job_.max_restarts > 0 && !job_.elastic && !Options::from_env().elastic) {
        throw CLI::ValidationError(
            "--max-restarts",
            "a group of fixed size cannot take a restarted rank back. If the program is "
            "written for an elastic group, add --elastic");
      }
      job_.is_listed = unlisted->count() == 0;
      status = launch(job_);
    });
  }
  RunCommand(const RunCommand&) = delete;
  RunCommand& operator=(const RunCommand&) = delete;

  // Keeps the words after PROGRAM and returns the others. CLI11 must not see the former: even as
  // positional arguments, it would rewrite some, such as "[1,2]".
  std::span<char*> take_program_arguments(std::span<char*> words) {
    if (words.size() < 2 || words[1] != command_->get_name()) return words;
    std::size_t program = 2;
    while (program < words.size() && words[program][0] == '-') {
      const CLI::Option* option = command_->get_option_no_throw(words[program]);
      program += option != nullptr && option->get_items_expected_min() > 0 ? 2 : 1;
    }
    if (program >= words.size()) return words;
    const auto arguments = words.subspan(program + 1);
    job_.command.insert(job_.command.end(), arguments.begin(), arguments.end());
    return words.first(program + 1);
  }

 private:
  CLI::App* command_;
  Job job_;
};

}  // namespace tensorcall::cli
