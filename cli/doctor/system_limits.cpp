#include "cli/doctor/system_limits.h"

#include <sys/resource.h>

#include <algorithm>

#include <fmt/core.h>

#include <tensorcall/detail/system_limits.h>

namespace tensorcall::cli {
namespace {

using Bound = std::optional<std::uint64_t>;

Bound lower_of(Bound a, Bound b) { return a && b ? std::min(a, b) : std::max(a, b); }

Bound ulimit_of(int resource) {
  rlimit limit{};
  ::getrlimit(resource, &limit);
  return limit.rlim_cur == RLIM_INFINITY ? Bound() : limit.rlim_cur;
}

}  // namespace

// docs/resources.md has what an agent takes.
std::vector<SystemLimit> system_limits(const Options& options) {
  const std::uint64_t descriptors = std::max(256, 64 + 4 * options.world_size);
  const std::uint64_t threads = 2 * static_cast<std::uint64_t>(options.max_running_handlers);
  return {
      {"descriptors", ulimit_of(RLIMIT_NOFILE), descriptors, false, "calls to further peers fail",
       fmt::format("Raise it with `ulimit -n {}`.", std::max<std::uint64_t>(descriptors, 4096))},
      {"memory", detail::memory_limit(), options.credit_bytes + options.backlog_bytes, true,
       "one slow peer's calls can fill it",
       "Give the job or its container more, or lower credit_bytes and backlog_bytes."},
      {"address_space", ulimit_of(RLIMIT_AS), std::uint64_t{8} << 30, true,
       "threads cannot start, and shared memory cannot be mapped",
       "Lift it with `ulimit -v unlimited`, and limit memory by a control group instead."},
      {"file_size", ulimit_of(RLIMIT_FSIZE), std::uint64_t{1} << 30, true,
       "larger tensors cannot use shared memory", "Lift it with `ulimit -f unlimited`."},
      {"threads", lower_of(ulimit_of(RLIMIT_NPROC), detail::cgroup_limit("pids", "pids.max")), threads, false,
       "handlers that block hold up others", "Raise `ulimit -u`, or the container's limit on processes."},
  };
}

}  // namespace tensorcall::cli
