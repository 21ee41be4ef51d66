// `tensorcall bench`: measures the round trip between two ranks.
#pragma once

#include <CLI/App.hpp>

namespace tensorcall::cli {

// If the command line names the subcommand, parsing runs it and sets `status`.
void add_bench_command(CLI::App& app, int& status);

}  // namespace tensorcall::cli
