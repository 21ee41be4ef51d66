#include "agents/config/addresses.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include <algorithm>
#include <array>
#include <memory>
#include <set>
#include <sstream>
#include <system_error>
#include <thread>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <tensorcall/error.h>

#include "core/os/event_loop.h"
#include "core/os/system.h"

namespace tensorcall::agents {
namespace {

struct Interface {
  std::string name;
  std::string address;
};

bool is_ipv4(const std::string& address) {
  in_addr parsed{};
  return ::inet_pton(AF_INET, address.c_str(), &parsed) == 1;
}

// Empty for a family other than IP's.
std::string text_of(const sockaddr& address) {
  if (address.sa_family != AF_INET && address.sa_family != AF_INET6) return {};
  const socklen_t size = address.sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  std::array<char, NI_MAXHOST> text{};
  ::getnameinfo(&address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

// One entry for each address of each interface that is up.
std::vector<Interface> interfaces() {
  ifaddrs* list = nullptr;
  core::check(::getifaddrs(&list), "cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, ::freeifaddrs);
  std::vector<Interface> found;
  for (const ifaddrs* each = list; each != nullptr; each = each->ifa_next) {
    if (each->ifa_addr == nullptr || (each->ifa_flags & IFF_UP) == 0) continue;
    std::string address = text_of(*each->ifa_addr);
    // A link-local address comes with a scope, as in "fe80::1%eth0", that means nothing on another machine.
    if (address.empty() || address.find('%') != std::string::npos) continue;
    found.push_back({each->ifa_name, std::move(address)});
  }
  std::stable_partition(found.begin(), found.end(), [](const auto& each) { return is_ipv4(each.address); });
  return found;
}

Lookup resolve(const std::string& host) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  if (const int error = ::getaddrinfo(host.c_str(), nullptr, &hints, &list); error != 0) {
    return {.failure = fmt::format("cannot look up {}: {}", host, ::gai_strerror(error))};
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(list, ::freeaddrinfo);
  std::vector<std::string> found;
  for (const addrinfo* each = list; each != nullptr; each = each->ai_next) {
    found.push_back(text_of(*each->ai_addr));
  }
  std::stable_partition(found.begin(), found.end(), is_ipv4);
  return {std::move(found)};
}

}  // namespace

bool is_address(const std::string& host) {
  in6_addr parsed{};
  return is_ipv4(host) || ::inet_pton(AF_INET6, host.c_str(), &parsed) == 1;
}

bool is_loopback(const std::string& address) {
  return address == "::1" || (address.starts_with("127.") && is_ipv4(address));
}

bool names_loopback(const std::string& host) { return host == "localhost" || is_loopback(host); }

bool is_on_this_machine(const std::string& address) {
  return is_loopback(address) ||
         std::ranges::any_of(interfaces(), [&](const Interface& each) { return each.address == address; });
}

std::vector<std::string> outward_addresses() {
  std::vector<std::string> found;
  for (Interface& each : interfaces()) {
    if (!is_loopback(each.address)) found.push_back(std::move(each.address));
  }
  if (found.empty()) found.emplace_back(kLoopback);
  return found;
}

// Connecting a datagram socket sends nothing.
std::string address_towards(const std::string& address) {
  const addrinfo hints{.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_DGRAM};
  addrinfo* far = nullptr;
  if (::getaddrinfo(address.c_str(), "9", &hints, &far) != 0) throw Error(address + " is not an IP address");
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(far, ::freeaddrinfo);
  const core::Descriptor socket = core::Descriptor::socket(far->ai_family, SOCK_DGRAM);
  core::check(::connect(socket.get(), far->ai_addr, far->ai_addrlen), "there is no route to " + address);
  core::SocketAddress own;
  ::getsockname(socket.get(), own.get(), &own.size);
  return text_of(*own.get());
}

std::vector<std::string> addresses_of_interfaces(const std::string& names) {
  // A lane's offer lists them, and must fit any limit on metadata.
  constexpr std::size_t kMostInterfaces = 8;
  if (names.empty()) return {};
  const std::vector<Interface> all = interfaces();
  std::string spaced = names;
  std::ranges::replace(spaced, ',', ' ');
  std::istringstream words(spaced);
  std::vector<std::string> addresses;
  bool are_known = true;
  for (std::string name; words >> name;) {
    const auto found = std::ranges::find(all, name, &Interface::name);
    are_known = are_known && found != all.end();
    if (are_known && std::ranges::count(addresses, found->address) == 0) addresses.push_back(found->address);
  }
  const std::string setting = fmt::format("network_interface (TENSORCALL_NETWORK_INTERFACE) is '{}'", names);
  if (addresses.size() > kMostInterfaces)
    throw UsageError(fmt::format("{}, but may name at most {} interfaces", setting, kMostInterfaces));
  if (are_known && !addresses.empty()) return addresses;
  std::set<std::string> known;
  for (const Interface& each : all) known.insert(each.name);
  throw UsageError(fmt::format("{}, but the interfaces that are up and have an address here are: {}", setting,
                               fmt::join(known, ", ")));
}

// Nothing can cancel getaddrinfo, and a silent name server holds it for many seconds. So it gets a thread
// that nobody waits for. On libuv's pool it would hold up both the agent's leaving and the exit of the
// process.
std::future<Lookup> look_up(const std::string& host) {
  std::packaged_task<Lookup()> task([host] { return resolve(host); });
  auto answer = task.get_future();
  try {
    std::thread(std::move(task)).detach();
  } catch (const std::system_error&) {
    throw Error(core::kOutOfThreads);
  }
  return answer;
}

}  // namespace tensorcall::agents
