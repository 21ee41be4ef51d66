#include "cli/bench/command.h"

#include <memory>
#include <stdexcept>
#include <string>

#include <CLI/CLI.hpp>

#include "cli/bench/callers.h"
#include "cli/bench/duration.h"
#include "cli/bench/pair.h"
#include "cli/bench/size.h"
#include "cli/bench/sparse.h"

namespace tensorcall::cli {
namespace {

CLI::App* add_sparse_command(CLI::App& bench, const std::shared_ptr<SparsePlan>& plan) {
  CLI::App* command =
      bench.add_subcommand("sparse", "Measure an embedding table with a server and two trainers");
  command->add_option("--rows", plan->rows, "Rows of 8 floats")
      ->capture_default_str()
      ->check(CLI::Range(std::int64_t{1}, std::int64_t{2'000'000'000}));
  command->add_option("--seconds", plan->seconds, "How long to measure")
      ->capture_default_str()
      ->check(CLI::Range(0.001, 3600.0));
  command->add_flag("--json", plan->json, "Print a JSON object");
  return command;
}

CLI::Option* add_time_option(CLI::App& command, const std::string& name, bench::Seconds& time,
                             const std::string& description) {
  const auto set = [name, &time](const std::string& text) {
    try {
      time = parse_duration(text);
    } catch (const std::invalid_argument& error) {
      throw CLI::ValidationError(name, error.what());
    }
  };
  return command.add_option_function<std::string>(name, set, description)->type_name("TIME");
}

CLI::App* add_callers_command(CLI::App& bench, const std::shared_ptr<CallersPlan>& plan) {
  CLI::App* command = bench.add_subcommand("callers", "Measure one server with more and more callers");
  command->footer(
      "It starts the server and a process for each caller on this machine. Under a launcher, rank 0 is the\n"
      "server and the other ranks are the callers.");
  command->add_option("--callers", plan->callers, "Numbers of callers (default: 1,2,4,8,16)")
      ->delimiter(',')
      ->check(CLI::Range(1, 1024));
  add_time_option(*command, "--sleep", plan->work.sleep, "How long each handler sleeps, such as 50us")
      ->excludes(add_time_option(*command, "--compute", plan->work.compute,
                                 "How long each handler computes, such as 200us"));
  command->add_option("--transport", plan->transport, "The transport to measure (default: shm, and then tcp)")
      ->check(CLI::IsMember({"shm", "tcp", "ucx"}));
  command->add_option("--seconds", plan->seconds, "How long to measure each number")
      ->capture_default_str()
      ->check(CLI::Range(0.001, 3600.0));
  command->add_flag("--json", plan->json, "Print one JSON object a line");
  return command;
}

}  // namespace

void add_bench_command(CLI::App& app, int& status) {
  CLI::App* command = app.add_subcommand("bench", "Measure the round trip of an echo between two ranks");
  command->footer(
      "It starts two ranks on this machine. To measure between two hosts, run it on both with the same\n"
      "options, under a launcher or with RANK, WORLD_SIZE, MASTER_ADDR, MASTER_PORT and TENSORCALL_TOKEN "
      "set.");

  const auto plan = std::make_shared<BenchPlan>();
  command->add_option("--transport", plan->transport, "The transport to measure (default: shm, and then tcp)")
      ->check(CLI::IsMember({"shm", "tcp", "ucx"}));
  command->add_option("--bytes", plan->sizes, "Sizes, such as 8 4K 1MiB (default: a sweep from 8 to 64M)")
      ->type_name("SIZE")
      ->delimiter(',')
      ->transform([](const std::string& text) {
        try {
          return std::to_string(parse_size(text));
        } catch (const std::invalid_argument& error) {
          throw CLI::ValidationError(error.what());
        }
      });
  command->add_flag("--json", plan->json, "Print one JSON object a line");

  const auto sparse_plan = std::make_shared<SparsePlan>();
  CLI::App* sparse = add_sparse_command(*command, sparse_plan);
  for (const char* name : {"--transport", "--bytes"}) sparse->excludes(command->get_option(name));
  const auto callers_plan = std::make_shared<CallersPlan>();
  CLI::App* callers = add_callers_command(*command, callers_plan);
  callers->excludes(command->get_option("--bytes"));
  command->require_subcommand(0, 1);
  command->callback([=, &status] {
    sparse_plan->json |= plan->json;
    callers_plan->json |= plan->json;
    if (callers_plan->transport.empty()) callers_plan->transport = plan->transport;
    if (callers->parsed()) {
      status = run_callers_bench(*callers_plan);
    } else {
      status = sparse->parsed() ? run_sparse_bench(*sparse_plan) : run_bench(*plan);
    }
  });
}

}  // namespace tensorcall::cli
