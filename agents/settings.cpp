#include "agents/settings.h"

#include <arpa/inet.h>

#include <algorithm>

#include <fmt/core.h>

#include <tensorcall/error.h>

namespace tensorcall::agents {
namespace {

constexpr std::int64_t kMaxWorldSize = 65536;
constexpr std::size_t kMaxName = 255;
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

std::string checked_host(std::string_view host) {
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

}  // namespace

Options checked(Options options) {
  if (options.rank == -1 || options.world_size == -1) {
    throw UsageError(
        fmt::format("the {} is not set: start the program with `tensorcall run -n N PROGRAM` or another "
                    "launcher, set RANK and WORLD_SIZE, or fill in the options",
                    options.rank == -1 ? "rank" : "world size"));
  }
  require_range("world_size (WORLD_SIZE)", options.world_size, 1, kMaxWorldSize);
  require_range("rank (RANK)", options.rank, 0, options.world_size - 1);
  require_range("master_port (MASTER_PORT)", options.master_port, 1, 65535);
  require_range("rendezvous_port (TENSORCALL_RENDEZVOUS_PORT)", options.rendezvous_port, 0, 65535);
  require_range("max_running_handlers", options.max_running_handlers, 1, 1 << 20);
  require_range("the length of the name", options.name.size(), 0, kMaxName);
  require_at_least("credit_bytes", options.credit_bytes, 1);
  require_at_least("limits.max_message_bytes", options.limits.max_message_bytes, kMinMessageBytes);
  require_at_least("limits.max_metadata_bytes", options.limits.max_metadata_bytes, kMinMessageBytes);
  require_at_least("limits.max_tensors", options.limits.max_tensors, 1);
  if (options.join_timeout <= Duration::zero() || options.call_timeout <= Duration::zero()) {
    throw UsageError("join_timeout and call_timeout must be positive; tc::kNoTimeout means none");
  }
  options.master_addr = checked_host(trimmed(options.master_addr));
  options.token = std::string(trimmed(options.token));
  if (options.name.empty()) options.name = fmt::format("worker{}", options.rank);
  return options;
}

// Any other host name may mean one address here and another elsewhere, as with Debian's 127.0.1.1.
std::string listen_host(const Options& options) {
  const std::string& host = options.master_addr;
  if (host == "localhost") return "127.0.0.1";
  in_addr address{};
  const bool loopback =
      host == "::1" || (host.starts_with("127.") && ::inet_pton(AF_INET, host.c_str(), &address) == 1);
  return loopback ? host : std::string();
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

}  // namespace tensorcall::agents
