#include "cli/common/job_record.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <fstream>
#include <string_view>

#include <fmt/format.h>

namespace tensorcall::cli {
namespace {

// Only the descriptors of processes with this name are searched.
constexpr const char* kLauncherName = "tensorcall";

// A child of the launcher has the descriptor too, for a moment, but another process id.
std::string record_name(int launcher) { return fmt::format("tensorcall-job-{}", launcher); }

bool is_this_users(const std::filesystem::path& path) {
  struct stat status {};
  return stat(path.c_str(), &status) == 0 && status.st_uid == geteuid();
}

void add_variable(std::string_view entry, Variables& variables) {
  const std::size_t equals = entry.find('=');
  if (equals != std::string_view::npos) variables.emplace(entry.substr(0, equals), entry.substr(equals + 1));
}

// The command, each variable and an empty entry, each followed by a zero byte. Without the last, the launcher
// is still writing.
std::optional<JobRecord> read_record(int launcher, const std::filesystem::path& path) {
  std::ifstream file(path);
  JobRecord record{.launcher = launcher};
  std::getline(file, record.command, '\0');
  for (std::string entry; std::getline(file, entry, '\0');) {
    if (entry.empty()) return record;
    add_variable(entry, record.variables);
  }
  return std::nullopt;
}

// A folder in /proc can vanish at any step.
std::vector<std::filesystem::path> entries_of(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> paths;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error))
    paths.push_back(entry->path());
  return paths;
}

}  // namespace

Variables variables_in(const char* const* list) {
  Variables variables;
  for (; *list != nullptr; ++list) add_variable(*list, variables);
  return variables;
}

int JobRecord::publish(const std::string& command, const Variables& variables) {
  std::string text = command + '\0';
  for (const auto& [name, value] : variables) text.append(name).append("=").append(value) += '\0';
  text += '\0';
  // Writing past `ulimit -f` would raise SIGXFSZ.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) != 0 || text.size() > limit.rlim_cur) return -1;
  prctl(PR_SET_NAME, kLauncherName);
  const int file = memfd_create(record_name(getpid()).c_str(), MFD_CLOEXEC);
  if (file < 0) return -1;
  if (fchmod(file, S_IRUSR) == 0 && write(file, text.data(), text.size()) == std::ssize(text)) return file;
  close(file);
  return -1;
}

std::optional<JobRecord> JobRecord::of(int process) {
  const std::filesystem::path folder = fmt::format("/proc/{}", process);
  std::string name;
  if (!is_this_users(folder) || !std::getline(std::ifstream(folder / "comm"), name) || name != kLauncherName)
    return std::nullopt;
  const std::string wanted = fmt::format("/memfd:{} (deleted)", record_name(process));
  for (const std::filesystem::path& path : entries_of(folder / "fd")) {
    std::error_code error;
    if (std::filesystem::read_symlink(path, error) == wanted && is_this_users(path))
      return read_record(process, path);
  }
  return std::nullopt;
}

std::vector<JobRecord> JobRecord::all() {
  std::vector<JobRecord> records;
  for (const std::filesystem::path& path : entries_of("/proc")) {
    const std::string name = path.filename();
    int process = 0;
    if (std::from_chars(name.data(), name.data() + name.size(), process).ec != std::errc()) continue;
    if (auto record = of(process)) records.push_back(std::move(*record));
  }
  std::ranges::sort(records, {}, &JobRecord::launcher);
  return records;
}

}  // namespace tensorcall::cli
