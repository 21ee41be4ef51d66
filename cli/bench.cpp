#include "cli/bench.h"

#include <memory>
#include <stdexcept>
#include <string>

#include <CLI/CLI.hpp>

#include "cli/bench_pair.h"
#include "cli/bench_size.h"

namespace tensorcall::cli {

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
  command->callback([plan, &status] { status = run_bench(*plan); });
}

}  // namespace tensorcall::cli
