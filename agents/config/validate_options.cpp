#include "agents/config/validate_options.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <set>

#include <fmt/core.h>

#include <tensorcall/error.h>

#include "agents/config/addresses.h"
#include "agents/config/launchers.h"
#include "core/os/clock.h"
#include "core/os/system.h"
#include "core/trace/text.h"

namespace tensorcall::agents {
namespace {

constexpr Duration kShortestHeartbeat = std::chrono::milliseconds(50);
constexpr std::size_t kMaxName = 255;
constexpr std::size_t kMaxGroupName = 64;
// An error reply must always fit.
constexpr std::uint64_t kMinMessageBytes = 1024;

template <class T>
void require_range(std::string_view name, T value, std::type_identity_t<T> least,
                   std::type_identity_t<T> most) {
  if (value >= least && value <= most) return;
  throw UsageError(fmt::format("{} is {}, but must be from {} to {}", name, value, least, most));
}

void require_at_least(std::string_view name, std::uint64_t value, std::uint64_t least) {
  if (value < least) throw UsageError(fmt::format("{} is {}, but must be at least {}", name, value, least));
}

void require_valid(PortRange range) {
  if (range.first == 0 && range.last == 0) return;
  if (range.first >= 1 && range.first <= range.last && range.last <= 65535) return;
  throw UsageError(fmt::format(
      "port_range (TENSORCALL_PORT_RANGE) is {}-{}, but must be ports from 1 to 65535, the lower one first",
      range.first, range.last));
}

void require_valid(const std::string& peer, const std::map<int, int>& device_map) {
  constexpr int kLastIndex = std::numeric_limits<decltype(Device::index)>::max();
  std::set<int> targets;
  for (const auto& [here, there] : device_map) {
    for (const int index : {here, there})
      require_range(fmt::format("a GPU's index in device_maps['{}']", peer), index, 0, kLastIndex);
    if (!targets.insert(there).second) {
      throw UsageError(
          fmt::format("device_maps['{}'] sends two GPUs to cuda:{}, so tensors from there could "
                      "not come back. To gather them on one GPU, have that peer set receive_cuda_on",
                      peer, there));
    }
  }
}

// PyTorch's users write the path as a URL.
std::string checked_path(std::string_view path) {
  constexpr std::string_view kScheme = "file://";
  return std::string(path.starts_with(kScheme) ? path.substr(kScheme.size()) : path);
}

std::string checked_host(std::string_view host) {
  if (host.empty()) {
    throw UsageError(
        "rank 0's host is not known. Set MASTER_ADDR to it, as in `mpirun -x MASTER_ADDR=node0 ...`, or set "
        "TENSORCALL_RENDEZVOUS_FILE to a path that all machines share");
  }
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  if (host.empty() || std::count(host.begin(), host.end(), ':') == 1 ||
      host.find_first_of("/[ ") != host.npos) {
    throw UsageError(
        fmt::format("master_addr (MASTER_ADDR) is '{}', but must be a host name or an IP address "
                    "alone; the port goes in MASTER_PORT",
                    host));
  }
  return std::string(host);
}

std::string checked_metrics_host(std::string_view given) {
  std::string host(given == "localhost" ? kLoopback : given);
  if (is_address(host)) return host;
  throw UsageError(fmt::format(
      "metrics_host (TENSORCALL_METRICS_HOST) is '{}', but must be an IP address of this machine, "
      "or 0.0.0.0 or :: for all of them",
      core::escaped_name(host)));
}

void require_place(Options& options) {
  if (options.elastic) {
    require_range("rank (RANK)", options.rank, -1, kMaxWorldSize - 1);
    options.world_size = -1;
    if (options.name.empty() && options.rank == -1) options.name = "worker-" + core::random_hex(4);
    return;
  }
  if (options.rank == -1 || options.world_size == -1) {
    const char* missing = options.rank == -1 ? "rank" : "world size";
    if (const std::string advice = advice_on_launcher(options); !advice.empty())
      throw UsageError(fmt::format("the {} is not set{}", missing, advice));
    throw UsageError(fmt::format(
        "the {} is not set: start the program with `tensorcall run -n N PROGRAM` or another "
        "launcher, set RANK and WORLD_SIZE, or fill in the options. A group of no fixed size is elastic",
        missing));
  }
  require_range("world_size (WORLD_SIZE)", options.world_size, 1, kMaxWorldSize);
  require_range("rank (RANK)", options.rank, 0, options.world_size - 1);
}

// It becomes part of a store's key and of a file's name.
void require_group_name(const std::string& group) {
  const auto is_plain = [](unsigned char c) {
    return c < 128 && (std::isalnum(c) != 0 || std::strchr("._-", c) != nullptr);
  };
  if (group.size() > kMaxGroupName || !std::ranges::all_of(group, is_plain)) {
    throw UsageError(
        fmt::format("group is '{}', but must be at most {} letters, digits, dots, dashes and underscores",
                    core::escaped_name(group), kMaxGroupName));
  }
}

void settle_timeouts(Options& options) {
  const Duration heartbeat = options.heartbeat_timeout;
  if (heartbeat < kShortestHeartbeat) {
    throw UsageError(
        fmt::format("heartbeat_timeout (TENSORCALL_HEARTBEAT_TIMEOUT) is {:g} s, but must be at least {:g} s",
                    core::seconds(heartbeat), core::seconds(kShortestHeartbeat)));
  }
  if (!options.eviction_timeout)
    options.eviction_timeout = heartbeat > kNoTimeout / 4 ? kNoTimeout : 4 * heartbeat;
  if (*options.eviction_timeout <= Duration::zero())
    throw UsageError(
        "eviction_timeout (TENSORCALL_EVICTION_TIMEOUT) must be positive; tc::kNoTimeout means none");
}

}  // namespace

void require_valid(const Retry& retry) {
  if (retry.attempts < 1)
    throw UsageError(fmt::format("a retry has {} attempts, but must have at least 1", retry.attempts));
  if (retry.backoff < Duration::zero() || retry.max_backoff < retry.backoff)
    throw UsageError("a retry's backoff must be from zero to its max_backoff");
}

Options checked(Options options) {
  apply_hints(options);
  require_place(options);
  settle_timeouts(options);
  options.group = std::string(trimmed(options.group));
  require_group_name(options.group);
  require_range("master_port (MASTER_PORT)", options.master_port, 1, 65535);
  require_range("rendezvous_port (TENSORCALL_RENDEZVOUS_PORT)", options.rendezvous_port, 0, 65535);
  require_range("observer_port (TENSORCALL_OBSERVER_PORT)", options.observer_port, 0, 65535);
  require_range("metrics_port (TENSORCALL_METRICS_PORT)", options.metrics_port, 0, 65535);
  if (options.metrics_port != 0) options.metrics_host = checked_metrics_host(trimmed(options.metrics_host));
  require_range("max_running_handlers", options.max_running_handlers, 1, 1 << 20);
  require_range("spin (TENSORCALL_SPIN), in seconds,", core::seconds(options.spin), 0, 1);
  require_range("the length of the name", options.name.size(), 0, kMaxName);
  require_at_least("credit_bytes", options.credit_bytes, 1);
  require_at_least("limits.max_message_bytes", options.limits.max_message_bytes, kMinMessageBytes);
  require_at_least("limits.max_metadata_bytes", options.limits.max_metadata_bytes, kMinMessageBytes);
  require_at_least("limits.max_tensors", options.limits.max_tensors, 1);
  if (options.join_timeout <= Duration::zero() || options.call_timeout <= Duration::zero()) {
    throw UsageError(
        "join_timeout (TENSORCALL_JOIN_TIMEOUT) and call_timeout must be positive; tc::kNoTimeout means "
        "none");
  }
  require_valid(options.port_range);
  for (const auto& [peer, device_map] : options.device_maps) require_valid(peer, device_map);
  if (options.receive_cuda_on && options.receive_cuda_on->index < 0)
    throw UsageError(fmt::format("receive_cuda_on has the index {}, but GPUs count from 0",
                                 options.receive_cuda_on->index));
  options.rendezvous_file = checked_path(trimmed(options.rendezvous_file));
  // The file alone names the group, so that its members can come from different launches.
  if (!options.store && !options.rendezvous_file.empty()) {
    options.master_port = Options().master_port;
    options.job_id.clear();
  }
  if (!meets_through_store(options)) options.master_addr = checked_host(trimmed(options.master_addr));
  options.network_interface = std::string(trimmed(options.network_interface));
  if (!options.network_interface.empty()) address_of_interface(options.network_interface);
  options.token = std::string(trimmed(options.token));
  if (options.name.empty()) options.name = fmt::format("worker{}", options.rank);
  return options;
}

Options checked_for_outsider(Options options) {
  options.elastic = true;
  options.rank = -1;
  const detail::LauncherHints hints = std::exchange(options.launcher_hints, {});
  options.launcher_hints.job_id = hints.job_id;
  options.launcher_hints.step_id = hints.step_id;
  options.trace.clear();
  options.metrics_port = 0;
  return checked(std::move(options));
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

}  // namespace tensorcall::agents
