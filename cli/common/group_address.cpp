#include "cli/common/group_address.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <memory>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include <tensorcall/detail/inspection.h>
#include <tensorcall/error.h>

namespace tensorcall::cli {
namespace {

// Its variables are ours for this long only, so that no program of ours is started with them.
Options options_of_process(int process) {
  const std::filesystem::path folder = fmt::format("/proc/{}", process);
  std::ifstream file(folder / "environ");
  if (!file)
    throw UsageError(
        fmt::format("cannot read the variables of process {}: {}", process, std::strerror(errno)));
  std::vector<std::string> variables;
  for (std::string variable; std::getline(file, variable, '\0');) variables.push_back(variable);
  std::vector<char*> theirs(variables.size() + 1);
  std::ranges::transform(variables, theirs.begin(), [](std::string& each) { return each.data(); });
  const auto restore = [](char** own) { environ = own; };
  const std::unique_ptr<char*, decltype(restore)> own(std::exchange(environ, theirs.data()));
  Options options = Options::from_env();
  if (options.rank < 0 && options.launcher_hints.advice.empty() && !options.elastic &&
      std::getenv("MASTER_PORT") == nullptr && std::getenv("TENSORCALL_TOKEN") == nullptr)
    throw UsageError(fmt::format(
        "process {} has no rank among its variables: name a rank, and not its launcher", process));
  if (!options.rendezvous_file.empty()) options.rendezvous_file = folder / "cwd" / options.rendezvous_file;
  return options;
}

}  // namespace

Options Target::options() const {
  Options options = process != 0 ? options_of_process(process) : Options::from_env();
  if (const auto& inferred = options.launcher_hints.master_addr; inferred && !inferred->empty())
    options.master_addr = *inferred;
  options.group = group;
  if (!address.empty()) detail::read_address(address, options);
  return options;
}

}  // namespace tensorcall::cli
