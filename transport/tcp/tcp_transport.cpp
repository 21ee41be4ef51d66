#include "transport/tcp/tcp_transport.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <cstring>

#include <fmt/core.h>
#include <uv.h>

#include "transport/tcp/tcp_connection.h"

namespace tensorcall::transport {
namespace {

using namespace std::chrono_literals;
using core::Descriptor;
using core::SocketAddress;

// Long enough for four lost SYNs, short enough to try the next transport within a call's deadline.
constexpr Duration kConnectTimeout = 20s;

Descriptor open_socket(int family) { return Descriptor::socket(family, SOCK_STREAM); }

void set_option(const Descriptor& socket, int level, int option, int value) {
  core::check(::setsockopt(socket.get(), level, option, &value, sizeof value), "cannot set a socket option");
}

bool parse(const std::string& host, std::uint16_t port, SocketAddress& address) noexcept {
  return uv_ip4_addr(host.c_str(), port, reinterpret_cast<sockaddr_in*>(address.get())) == 0 ||
         uv_ip6_addr(host.c_str(), port, reinterpret_cast<sockaddr_in6*>(address.get())) == 0;
}

bool is_connected(const Descriptor& socket) {
  SocketAddress remote;
  return ::getpeername(socket.get(), remote.get(), &remote.size) == 0;
}

// Dialling a free local port can pick that same port as the source, which connects a socket to itself.
bool is_connected_to_itself(const Descriptor& socket) {
  SocketAddress local;
  SocketAddress remote;
  return ::getsockname(socket.get(), local.get(), &local.size) == 0 &&
         ::getpeername(socket.get(), remote.get(), &remote.size) == 0 &&
         std::memcmp(local.get(), remote.get(), local.size) == 0;
}

// One `connect`, on the loop's thread.
struct Dial : std::enable_shared_from_this<Dial> {
  Dial(core::EventLoop& loop, Endpoint where, Transport::OnConnect on_connect)
      : loop(loop), where(std::move(where)), on_connect(std::move(on_connect)) {}

  void start() {
    SocketAddress address;
    if (!parse(where.host, where.port, address)) return fail("that is not an IP address");
    socket = open_socket(address.storage.ss_family);
    if (!socket || (::connect(socket.get(), address.get(), address.size) != 0 && errno != EINPROGRESS)) {
      return fail(errno);
    }
    loop.await(socket.get(), core::EventLoop::Event::writable, kConnectTimeout,
               [self = shared_from_this()](bool ready) { self->finish(ready); });
  }

  void fail(const std::string& reason, Refusal::Kind kind = Refusal::Kind::other) const {
    on_connect(nullptr,
               {fmt::format("cannot connect to {} port {}: {}", where.host, where.port, reason), kind});
  }
  void fail(int error) const {
    fail(core::error_text(error),
         error == ECONNREFUSED ? Refusal::Kind::nobody_listens : Refusal::Kind::other);
  }

  void finish(bool ready) {
    int error = ETIMEDOUT;
    socklen_t size = sizeof error;
    // A process that was frozen finds its time up before it looks at the socket.
    if (ready || is_connected(socket)) ::getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size);
    if (error == 0 && is_connected_to_itself(socket)) error = ECONNREFUSED;
    if (error != 0) return fail(error);
    std::unique_ptr<Connection> connection;
    try {
      connection = std::make_unique<TcpConnection>(std::move(socket));
    } catch (const std::exception& failure) {
      return fail(failure.what());
    }
    on_connect(std::move(connection), {});
  }

  core::EventLoop& loop;
  Endpoint where;
  Transport::OnConnect on_connect;
  Descriptor socket;
};

}  // namespace

std::unique_ptr<Listener> listen_for_sockets(core::EventLoop& loop, const Endpoint& where,
                                             SocketListener::OnSocket on_socket) {
  // Where the kernel has IPv6, its wildcard takes IPv4 connections too.
  const std::string host = !where.host.empty() ? where.host : open_socket(AF_INET6) ? "::" : "0.0.0.0";
  SocketAddress address;
  if (!parse(host, where.port, address))
    throw UsageError(fmt::format("cannot listen on '{}', which is not an IP address", host));
  const std::string action = fmt::format("cannot listen on {} port {}", host, where.port);
  Descriptor socket = open_socket(address.storage.ss_family);
  core::check(socket.get(), action);
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  if (address.storage.ss_family == AF_INET6) set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  core::check(::bind(socket.get(), address.get(), address.size), action);
  core::check(::getsockname(socket.get(), address.get(), &address.size), action);
  // The port lies at the same offset in both families.
  const std::uint16_t port = ntohs(reinterpret_cast<const sockaddr_in*>(address.get())->sin_port);
  return std::make_unique<SocketListener>(loop, std::move(socket), Endpoint{where.host, port},
                                          std::move(on_socket));
}

std::unique_ptr<Listener> TcpTransport::listen(const Endpoint& where, OnAccept on_accept) {
  return listen_for_sockets(loop_, where, [on_accept = std::move(on_accept)](Descriptor accepted) {
    on_accept(std::make_unique<TcpConnection>(std::move(accepted)));
  });
}

void TcpTransport::connect(const Endpoint& where, OnConnect on_connect) {
  loop_.post([dial = std::make_shared<Dial>(loop_, where, std::move(on_connect))] { dial->start(); });
}

}  // namespace tensorcall::transport
