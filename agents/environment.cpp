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

#include "agents/settings.h"

namespace tensorcall {
namespace {

struct Launcher {
  const char* rank;
  const char* world_size;
  // Together they tell one run of a job from any other.
  std::array<const char*, 2> job;
};

// Innermost first: torchrun may run under mpirun, and either of them under Slurm.
constexpr std::array kLaunchers{
    Launcher{"RANK", "WORLD_SIZE", {"TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"}},
    Launcher{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", {}},
    Launcher{"PMI_RANK", "PMI_SIZE", {}},
    Launcher{"SLURM_PROCID", "SLURM_NTASKS", {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
};

// A variable that is blank counts as unset.
std::string text_of(const char* name) {
  const char* value = name != nullptr ? std::getenv(name) : nullptr;
  return std::string(agents::trimmed(value != nullptr ? value : ""));
}

std::string lower_case_of(const char* name) {
  std::string text = text_of(name);
  std::transform(text.begin(), text.end(), text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text;
}

void read(const char* name, std::string& option) {
  if (std::string text = text_of(name); !text.empty()) option = std::move(text);
}

void read(const char* name, int& option) {
  const std::string text = text_of(name);
  if (text.empty()) return;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), option);
  if (error != std::errc() || end != text.data() + text.size() || option < 0) {
    throw UsageError(fmt::format("{} is '{}', but must be a whole number from 0 to 2147483647", name, text));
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

}  // namespace

Options Options::from_env() {
  Options options;
  const auto* found = std::find_if(kLaunchers.begin(), kLaunchers.end(),
                                   [](const Launcher& each) { return !text_of(each.rank).empty(); });
  const Launcher& launcher = found != kLaunchers.end() ? *found : kLaunchers.front();
  read(launcher.rank, options.rank);
  read(launcher.world_size, options.world_size);
  for (const char* name : launcher.job) {
    if (const std::string part = text_of(name); !part.empty()) options.job_id += part + ";";
  }
  read("MASTER_ADDR", options.master_addr);
  read("MASTER_PORT", options.master_port);
  read("TENSORCALL_RENDEZVOUS_PORT", options.rendezvous_port);
  read("TENSORCALL_JOB_ID", options.job_id);
  read("TENSORCALL_TOKEN", options.token);
  read("TENSORCALL_TRANSPORTS", options.transports);
  read("TENSORCALL_LOG", options.log_level);
  return options;
}

}  // namespace tensorcall
