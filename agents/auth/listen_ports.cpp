#include "agents/auth/listen_ports.h"

#include <algorithm>

#include <fmt/core.h>

#include "agents/config/addresses.h"
#include "agents/config/launchers.h"
#include "agents/config/validate_options.h"

namespace tensorcall::agents {
namespace {

// Neighbouring jobs tend to take MASTER_PORT + 1, + 2 and so on, or round steps. A prime step avoids them.
constexpr int kPortStep = 101;
constexpr int kPortCount = 8;
constexpr int kLowestPort = 1024;

// Some launchers tell rank 0 that it is at "localhost", and only the others its real name. So a loopback
// address keeps the group on this machine only if nobody has given it, or if nobody else could come.
bool stays_on_loopback(const Options& options) {
  const bool is_given =
      options.master_addr == "localhost" || options.master_addr == options.launcher_hints.given_master_addr;
  const std::string& interface = options.network_interface;
  return !is_given || is_launched_on_one_machine(options) ||
         (!options.token.empty() && options.token.size() < kShortestSecret) ||
         (!interface.empty() && is_loopback(address_of_interface(interface)));
}

// Any host name but "localhost" may mean one address here and another elsewhere, as with Debian's 127.0.1.1.
std::string host_for_master(const Options& options) {
  if (!names_loopback(options.master_addr) || !stays_on_loopback(options)) return {};
  return options.master_addr == "localhost" ? kLoopback : options.master_addr;
}

Ports ports_of(PortRange range) {
  Ports ports;
  for (int port = range.first; port <= range.last; ++port) ports.push_back(static_cast<std::uint16_t>(port));
  return ports;
}

Ports ports_after(int master_port, int skipped) {
  Ports ports;
  for (int i = skipped + 1; i <= skipped + kPortCount; ++i) {
    const int port = master_port + i * kPortStep;
    ports.push_back(static_cast<std::uint16_t>(port <= 65535 ? port : port - 65536 + kLowestPort));
  }
  return ports;
}

}  // namespace

std::string call_host(const Options& options) {
  if (!options.network_interface.empty()) return address_of_interface(options.network_interface);
  return meets_through_store(options) ? std::string() : host_for_master(options);
}

std::vector<std::string> further_hosts(const Options& options) {
  std::vector<std::string> hosts = addresses_of_interfaces(options.network_interface);
  if (!hosts.empty()) hosts.erase(hosts.begin());
  return hosts;
}

// Without a store the others come to master_addr, which need not be on the interface that calls use.
std::string rendezvous_host(const Options& options) {
  return meets_through_store(options) ? call_host(options) : host_for_master(options);
}

// Two processes that race for one port can both lose it. So each rank starts at a port of its own, and the
// rendezvous at the far end.
Ports call_ports(const Options& options) {
  Ports ports = ports_of(options.port_range);
  for (const int kept : {options.rendezvous_port, options.observer_port}) {
    if (kept != 0) std::erase(ports, kept);
  }
  if (!ports.empty())
    std::rotate(ports.begin(), ports.begin() + std::max(options.rank, 0) % std::ssize(ports), ports.end());
  return ports;
}

Ports rendezvous_ports(const Options& options) {
  if (options.rendezvous_port != 0) return {static_cast<std::uint16_t>(options.rendezvous_port)};
  if (meets_through_store(options)) {
    Ports ports = ports_of(options.port_range);
    std::ranges::reverse(ports);
    return ports;
  }
  return ports_after(options.master_port, 0);
}

bool waits_on_master_port(const Options& options) {
  return options.launcher_hints.uses_master_port && !options.elastic && options.rendezvous_port == 0 &&
         !meets_through_store(options);
}

Ports observer_ports(const Options& options) {
  if (options.observer_port != 0) return {static_cast<std::uint16_t>(options.observer_port)};
  return ports_after(options.master_port, kPortCount);
}

std::unique_ptr<Listener> listen_on_first_free(Authenticator& authenticator, Transport& transport,
                                               const std::string& host, const Ports& ports,
                                               const Authenticator::OnHandshake& on_handshake) {
  for (const std::uint16_t port : ports) {
    try {
      return authenticator.listen(transport, {host, port}, on_handshake);
    } catch (const Error&) {
      if (port == ports.back()) throw;
    }
  }
  throw Error("its only port is the rendezvous port");
}

std::string describe_full_range(const Options& options, std::string_view reason) {
  return fmt::format(
      "rank {} finds no free port from {} to {} ({}). Widen port_range (TENSORCALL_PORT_RANGE): it needs a "
      "port for each rank on the machine, and one for the rendezvous",
      options.rank, options.port_range.first, options.port_range.last, reason);
}

}  // namespace tensorcall::agents
