// Preloaded into every contender, so that all have the congestion control that tensorcall picks on loopback.
#include <dlfcn.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <string_view>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" [[gnu::visibility("default")]] int socket(int domain, int type, int protocol) noexcept {
  static const auto next = reinterpret_cast<decltype(&socket)>(::dlsym(RTLD_NEXT, "socket"));
  constexpr std::string_view kUnpaced = "reno";
  const int made = next(domain, type, protocol);
  // Any other socket than TCP's refuses it. An accepted one has its listener's.
  if (made >= 0) ::setsockopt(made, IPPROTO_TCP, TCP_CONGESTION, kUnpaced.data(), kUnpaced.size());
  return made;
}
