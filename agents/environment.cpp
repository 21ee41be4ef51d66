// Options from the variables that launchers set.

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <sstream>

#include <fmt/core.h>

#include <tensorcall/error.h>
#include <tensorcall/options.h>

#include "agents/host_list.h"
#include "agents/settings.h"

namespace tensorcall {
namespace {

// A variable that is blank counts as unset.
std::string text_of(const char* name) {
  const char* value = std::getenv(name);
  return std::string(agents::trimmed(value != nullptr ? value : ""));
}

bool is_set(const char* name) { return !text_of(name).empty(); }

std::string lower_case_of(const char* name) {
  std::string text = text_of(name);
  std::transform(text.begin(), text.end(), text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text;
}

void read(const char* name, std::string& option) {
  if (std::string text = text_of(name); !text.empty()) option = std::move(text);
}

bool parse(std::string_view text, int& number) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size() && number >= 0;
}

void read(const char* name, int& option) {
  const std::string text = text_of(name);
  if (!text.empty() && !parse(text, option)) {
    throw UsageError(fmt::format("{} is '{}', but must be a whole number from 0 to 2147483647", name, text));
  }
}

void read(const char* name, PortRange& option) {
  const std::string text = text_of(name);
  if (text.empty()) return;
  const std::size_t dash = text.find('-');
  const std::string first = text.substr(0, dash);
  const std::string last = dash == std::string::npos ? first : text.substr(dash + 1);
  if (!parse(agents::trimmed(first), option.first) || !parse(agents::trimmed(last), option.last)) {
    throw UsageError(fmt::format("{} is '{}', but must be a range of ports such as 40000-40100", name, text));
  }
}

void read(const char* name, std::vector<std::string>& option) {
  std::string text = lower_case_of(name);
  if (text.empty()) return;
  std::replace(text.begin(), text.end(), ',', ' ');
  option.clear();
  std::istringstream words(text);
  for (std::string word; words >> word;) option.push_back(word);
}

void read(const char* name, LogLevel& option) {
  static constexpr std::array<std::string_view, 4> kLevels{"debug", "info", "warning", "error"};
  const std::string text = lower_case_of(name);
  if (text.empty()) return;
  const auto* level = std::find(kLevels.begin(), kLevels.end(), text);
  if (level == kLevels.end()) {
    throw UsageError(fmt::format("{} is '{}', but must be debug, info, warning or error", name, text));
  }
  option = static_cast<LogLevel>(level - kLevels.begin());
}

void read(const char* name, bool& option) {
  const std::string text = lower_case_of(name);
  if (text.empty()) return;
  option = text == "1" || text == "true" || text == "yes" || text == "on";
  if (!option && text != "0" && text != "false" && text != "no" && text != "off")
    throw UsageError(fmt::format("{} is '{}', but must be 1 or 0", name, text));
}

std::optional<Duration> timeout_in(const char* name) {
  const std::string text = lower_case_of(name);
  if (text.empty()) return std::nullopt;
  if (text == "none") return kNoTimeout;
  double seconds = 0;
  const char* last = text.data() + text.size();
  const auto [end, error] = std::from_chars(text.data(), last, seconds);
  const std::string_view unit = agents::trimmed({end, last});
  if (error != std::errc() || !(seconds > 0) || (!unit.empty() && unit != "s"))
    throw UsageError(
        fmt::format("{} is '{}', but must be a positive number of seconds, or none", name, text));
  const std::chrono::duration<double> time(seconds);
  return time < kNoTimeout / 2 ? std::chrono::ceil<Duration>(time) : kNoTimeout;
}

void add_to_job_id(const char* name, Options& options) {
  if (is_set(name)) options.job_id += text_of(name) + ";";
}

// Also `tensorcall run`, and ranks that are started by hand.
void read_torchrun(Options& options) {
  read("RANK", options.rank);
  read("WORLD_SIZE", options.world_size);
  add_to_job_id("TORCHELASTIC_RUN_ID", options);
  // Each node counts only the restarts that it caused, so the counts of several nodes drift apart.
  int nodes = 1;
  read("GROUP_WORLD_SIZE", nodes);
  if (nodes == 1) add_to_job_id("TORCHELASTIC_RESTART_COUNT", options);
}

// No MPI launcher names rank 0's host. That is not yet an error: the program may still set it.
void read_mpi(const char* rank, const char* size, const char* local_size, Options& options) {
  read(rank, options.rank);
  read(size, options.world_size);
  int ranks_here = options.world_size;
  read(local_size, ranks_here);
  if (ranks_here < options.world_size) options.launcher_hints.master_addr = "";
}

void read_slurm(Options& options) {
  read("SLURM_PROCID", options.rank);
  read(is_set("SLURM_STEP_NUM_TASKS") ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS", options.world_size);
  add_to_job_id("SLURM_JOB_ID", options);
  add_to_job_id("SLURM_STEP_ID", options);
  const std::string nodes = text_of("SLURM_STEP_NODELIST");
  if (nodes.empty() || text_of("SLURM_STEP_NUM_NODES") == "1" || is_set("MASTER_ADDR")) return;
  const std::optional<std::string> host = agents::first_host(nodes);
  if (!host) {
    throw UsageError(
        fmt::format("SLURM_STEP_NODELIST is '{}', which is not a list of hosts such as dev[7-10]. Set "
                    "MASTER_ADDR to rank 0's host",
                    nodes));
  }
  options.launcher_hints.master_addr = host;
}

// `srun --mpi=pmi2` sets PMI's variables too, and its own tell more. MPICH's launcher, which may itself be a
// step, always says how many ranks are local.
bool pmi_is_from_srun() {
  return is_set("SLURM_STEP_NUM_TASKS") && text_of("SLURM_STEP_NUM_TASKS") == text_of("PMI_SIZE") &&
         !is_set("MPI_LOCALNRANKS");
}

// Innermost first: torchrun may run under mpirun, and either of them under Slurm.
void read_launcher(Options& options) {
  if (is_set("RANK")) return read_torchrun(options);
  if (is_set("OMPI_COMM_WORLD_RANK")) {
    read_mpi("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", options);
    return read("PMIX_NAMESPACE", options.launcher_hints.job_id);
  }
  if (is_set("PMI_RANK") && !pmi_is_from_srun())
    return read_mpi("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", options);
  if (is_set("SLURM_PROCID")) return read_slurm(options);
  // The program may set the rank itself.
  read_torchrun(options);
}

}  // namespace

Options Options::from_env() {
  Options options;
  read_launcher(options);
  options.launcher_hints.world_size = options.world_size;
  read("LOCAL_RANK", options.launcher_hints.local_rank);
  read("LOCAL_WORLD_SIZE", options.launcher_hints.local_world_size);
  if (is_set("MASTER_ADDR")) options.launcher_hints.master_addr.reset();
  read("MASTER_ADDR", options.master_addr);
  read("MASTER_PORT", options.master_port);
  read("TENSORCALL_RENDEZVOUS_PORT", options.rendezvous_port);
  read("TENSORCALL_RENDEZVOUS_FILE", options.rendezvous_file);
  read("TENSORCALL_NETWORK_INTERFACE", options.network_interface);
  read("TENSORCALL_PORT_RANGE", options.port_range);
  read("TENSORCALL_JOB_ID", options.job_id);
  read("TENSORCALL_TOKEN", options.token);
  read("TENSORCALL_TRANSPORTS", options.transports);
  read("TENSORCALL_ELASTIC", options.elastic);
  read("TENSORCALL_DIAL_ONLY", options.dial_only);
  read("TENSORCALL_TLS", options.tls);
  options.heartbeat_timeout = timeout_in("TENSORCALL_HEARTBEAT_TIMEOUT").value_or(options.heartbeat_timeout);
  options.eviction_timeout = timeout_in("TENSORCALL_EVICTION_TIMEOUT");
  read("TENSORCALL_OBSERVER_PORT", options.observer_port);
  read("TENSORCALL_TRACE", options.trace);
  read("TENSORCALL_LOG", options.log_level);
  return options;
}

}  // namespace tensorcall
