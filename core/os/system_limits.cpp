#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include <tensorcall/detail/system_limits.h>

namespace tensorcall::detail {

// A line names the controller, unless it is of version 2, and a file says "max" for no limit.
std::optional<std::uint64_t> cgroup_limit(const std::string& controller, const std::string& version_1_file) {
  std::optional<std::uint64_t> lowest;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string id, name, path;
       std::getline(groups, id, ':') && std::getline(groups, name, ':') && std::getline(groups, path);) {
    if (!name.empty() && name != controller) continue;
    std::filesystem::path folder = "/sys/fs/cgroup/" + name;
    for (const auto& step : std::filesystem::path(path)) {
      folder /= step.relative_path();
      if (std::uint64_t limit = 0;
          std::ifstream(folder / (name.empty() ? controller + ".max" : version_1_file)) >> limit)
        lowest = std::min(lowest.value_or(limit), limit);
    }
  }
  return lowest;
}

std::uint64_t memory_limit() {
  const auto machine = static_cast<std::uint64_t>(::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE));
  return std::min(machine, cgroup_limit("memory", "memory.limit_in_bytes").value_or(machine));
}

}  // namespace tensorcall::detail
