// The IP addresses of this machine and of others, as text. In every list, IPv4 comes first.
#pragma once

#include <future>
#include <string>
#include <vector>

namespace tensorcall::agents {

inline constexpr const char* kLoopback = "127.0.0.1";

bool is_address(const std::string& host);
bool is_loopback(const std::string& address);
// Also true for "localhost".
bool names_loopback(const std::string& host);
bool is_on_this_machine(const std::string& address);

// Those that another machine might reach. If there are none, loopback.
std::vector<std::string> outward_addresses();
// The one of this machine's from which packets to that address would leave. Throws Error if none would.
std::string address_towards(const std::string& address);
// One for each name in a list with commas or spaces. Throws a UsageError that lists the interfaces there are.
std::vector<std::string> addresses_of_interfaces(const std::string& names);
// The first of those.
inline std::string address_of_interface(const std::string& names) {
  return addresses_of_interfaces(names).at(0);
}

struct Lookup {
  std::vector<std::string> addresses;
  // Why there are none.
  std::string failure;
};

// The future may be dropped without waiting.
std::future<Lookup> look_up(const std::string& host);

}  // namespace tensorcall::agents
