#include "cli/common/group_address.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <memory>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include <tensorcall/detail/escaping.h>
#include <tensorcall/detail/inspection.h>
#include <tensorcall/error.h>

#include "cli/common/job_record.h"

namespace tensorcall::cli {
namespace {

std::vector<std::string> variables_of(const JobRecord& job) {
  std::vector<std::string> variables;
  variables.reserve(job.variables.size());
  for (const auto& [name, value] : job.variables) variables.push_back(fmt::format("{}={}", name, value));
  return variables;
}

std::vector<std::string> variables_of(int process) {
  if (const auto job = JobRecord::of(process)) return variables_of(*job);
  std::vector<std::string> variables;
  std::ifstream file(fmt::format("/proc/{}/environ", process));
  if (!file)
    throw UsageError(
        fmt::format("cannot read the variables of process {}: {}", process, std::strerror(errno)));
  for (std::string variable; std::getline(file, variable, '\0');) variables.push_back(variable);
  return variables;
}

// Its variables are ours for this long only, so that no program of ours is started with them.
Options options_of_process(int process, std::vector<std::string> variables) {
  const std::filesystem::path folder = fmt::format("/proc/{}", process);
  std::vector<char*> theirs(variables.size() + 1);
  std::ranges::transform(variables, theirs.begin(), [](std::string& each) { return each.data(); });
  const auto restore = [](char** own) { environ = own; };
  const std::unique_ptr<char*, decltype(restore)> own(std::exchange(environ, theirs.data()));
  Options options = Options::from_env();
  if (options.rank < 0 && options.launcher_hints.advice.empty() && !options.elastic &&
      std::getenv("MASTER_PORT") == nullptr && std::getenv("TENSORCALL_TOKEN") == nullptr)
    throw UsageError(fmt::format(
        "process {} has no rank among its variables: name a rank, or a `tensorcall run` of yours", process));
  if (!options.rendezvous_file.empty()) options.rendezvous_file = folder / "cwd" / options.rendezvous_file;
  return options;
}

std::string value_in(const Variables& variables, const char* name) {
  const auto found = variables.find(name);
  return found != variables.end() ? found->second : "";
}

// Whoever has set one of these means a group that has the same value.
bool agrees_with(const Variables& own, const JobRecord& job) {
  return std::ranges::all_of(std::array{"MASTER_ADDR", "MASTER_PORT", "TENSORCALL_JOB_ID",
                                        "TENSORCALL_RENDEZVOUS_FILE", "TENSORCALL_TOKEN"},
                             [&](const char* name) {
                               return value_in(own, name).empty() ||
                                      value_in(own, name) == value_in(job.variables, name);
                             });
}

std::string describe_job(const JobRecord& job) {
  constexpr std::size_t kLongestCommand = 80;
  std::string command = job.command.substr(0, kLongestCommand);
  std::ranges::replace(command, '\n', ' ');
  return fmt::format("--pid {}  (-n {} {}{})", job.launcher, value_in(job.variables, "WORLD_SIZE"),
                     detail::escaped(command), job.command.size() > kLongestCommand ? "..." : "");
}

}  // namespace

bool Target::find_job(const std::string& job_id) {
  Variables own = variables_in(environ);
  // A rank's own variables name its group, which it may not have joined yet.
  if (is_given() || !value_in(own, "RANK").empty()) return true;
  if (!job_id.empty()) own["TENSORCALL_JOB_ID"] = job_id;
  std::vector<JobRecord> jobs = JobRecord::all();
  std::erase_if(jobs, [&](const JobRecord& job) { return !agrees_with(own, job); });
  if (jobs.size() == 1) {
    try {
      found = options_of_process(jobs.front().launcher, variables_of(jobs.front()));
    } catch (const UsageError&) {
      return true;  // No agent can start with these variables.
    }
    process = jobs.front().launcher;
    fmt::print(stderr, "tensorcall: using {}\n", describe_job(jobs.front()));
  } else if (!jobs.empty()) {
    fmt::print(stderr, "tensorcall: {} of your jobs are running here. To choose one, add:\n", jobs.size());
    for (const JobRecord& job : jobs) fmt::print(stderr, "  {}\n", describe_job(job));
  }
  return jobs.size() <= 1;
}

void Target::require_one_job(const std::string& job_id) {
  if (!find_job(job_id)) throw UsageError("no job is chosen");
}

Options Target::options() const {
  Options options = found          ? *found
                    : process != 0 ? options_of_process(process, variables_of(process))
                                   : Options::from_env();
  if (const auto& inferred = options.launcher_hints.master_addr; inferred && !inferred->empty())
    options.master_addr = *inferred;
  options.group = group;
  if (!address.empty()) detail::read_address(address, options);
  return options;
}

}  // namespace tensorcall::cli
