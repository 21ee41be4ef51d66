#include "cli/bench/command.h"

#include <memory>
#include <stdexcept>
#include <string>

#include <CLI/CLI.hpp>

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

}  // namespace

void add_bench_command(CLI::App& app, int& status) {
  CLI::App* command = app.add_subcommand("bench", "Measure the round trip of an echo between two ranks");
  command->footer(
      "It starts two ranks on this machine. To measure between two hosts, run it on both with the same\n"
      "options, under a launcher or with RANK, WORLD_SIZE, MASTER_ADDR, MASTER_PORT and TENSORCALL_TOKEN "
      "set.");

  const auto plan = std::make_shared<BenchPlan>();
  command->add_option("--transport", plan->transport, "The transport to measure (default: each in turn)")
      ->check(CLI::IsMember({"shm", "tcp"}));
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
  command->require_subcommand(0, 1);
  command->callback([=, &status] {
    sparse_plan->json |= plan->json;
    status = sparse->parsed() ? run_sparse_bench(*sparse_plan) : run_bench(*plan);
  });
}

}  // namespace tensorcall::cli
