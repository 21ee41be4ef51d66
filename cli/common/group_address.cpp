#include "cli/common/group_address.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <memory>
#include <utility>
#include <vector>

#include <fmt/core.h>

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

bool is_number(std::string_view text) {
  return !text.empty() && text.find_first_not_of("0123456789") == std::string_view::npos;
}

void read_address(std::string_view address, Options& options) {
  if (address.starts_with("tcp://")) address = address.substr(6, address.find('/', 6) - 6);
  if (address.starts_with("file://")) address.remove_prefix(7);
  const bool is_file = address.find('/') != std::string_view::npos;
  options.rendezvous_file = is_file ? address : "";
  if (is_file) return;

  std::string_view host = is_number(address) ? "" : address;
  std::string_view port = is_number(address) ? address : "";
  const std::size_t colon = address.rfind(':');
  if (colon != std::string_view::npos && (address.find(':') == colon || address[colon - 1] == ']')) {
    host = address.substr(0, colon);
    port = address.substr(colon + 1);
  }
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  if (!host.empty()) options.master_addr = host;
  if (port.empty()) return;
  if (!is_number(port) || std::from_chars(port.begin(), port.end(), options.master_port).ec != std::errc())
    throw UsageError(
        fmt::format("the address is '{}', but must be HOST, HOST:PORT or the path of a file", address));
}

}  // namespace

Options Target::options() const {
  Options options = process != 0 ? options_of_process(process) : Options::from_env();
  if (const auto& inferred = options.launcher_hints.master_addr; inferred && !inferred->empty())
    options.master_addr = *inferred;
  if (!address.empty()) read_address(address, options);
  return options;
}

}  // namespace tensorcall::cli
