// The command lines of `tensorcall doctor`, `top`, `merge` and `report`.
#pragma once

#include <CLI/CLI.hpp>

namespace tensorcall::cli {

// Adds the subcommands to `app`. When one runs, it leaves its exit status in `status`.
void add_observing_commands(CLI::App& app, int& status);

}  // namespace tensorcall::cli
