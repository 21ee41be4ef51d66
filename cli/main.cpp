// The tensorcall command. CLI11 is slow to compile, so most command lines are in headers that only this file
// includes.
#include <cstdio>
#include <exception>
#include <filesystem>
#include <stdexcept>

#include <CLI/CLI.hpp>
#include <fmt/core.h>

#include <tensorcall/detail/escaping.h>

#include "cli/bench/command.h"
#include "cli/call/command.h"
#include "cli/doctor/command.h"
#include "cli/run/command.h"
#include "cli/top/command.h"
#include "cli/trace/command.h"

namespace {

// Ends the parsing of the command line, as --version does.
[[noreturn]] void print_cmake_dir() {
#ifdef TENSORCALL_BIN_TO_CMAKE_DIR
  const auto programs = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  const auto folder = (programs / TENSORCALL_BIN_TO_CMAKE_DIR).lexically_normal();
  if (std::filesystem::exists(folder / "tensorcall-config.cmake")) {
    fmt::print("{}\n", folder.native());
    throw CLI::Success();
  }
#endif
  throw std::runtime_error("this copy has no CMake package: install it with pip or `cmake --install`");
}

}  // namespace

int main(int argc, char** argv) try {
  CLI::App app("Starts, measures and watches jobs that use tensorcall.", "tensorcall");
  app.set_version_flag("--version", "tensorcall " TENSORCALL_VERSION);
  app.add_flag_callback("--cmake-dir", print_cmake_dir, "Print the folder of the CMake package and exit")
      ->trigger_on_parse();
  app.require_subcommand(1);

  int status = 0;
  tensorcall::cli::RunCommand run(app, status);
  tensorcall::cli::add_bench_command(app, status);
  tensorcall::cli::add_call_command(app);
  tensorcall::cli::add_doctor_command(app, status);
  tensorcall::cli::add_top_command(app);
  tensorcall::cli::add_trace_commands(app);
  const auto own = run.take_program_arguments({argv, argv + argc});
  try {
    app.parse(static_cast<int>(own.size()), own.data());
  } catch (const CLI::ParseError& error) {
    constexpr int kUsageStatus = 2;
    return app.exit(error) == 0 ? 0 : kUsageStatus;
  }
  return status;
} catch (const std::exception& error) {
  fmt::print(stderr, "tensorcall: {}\n", tensorcall::detail::escaped(error.what()));
  return 1;
}
