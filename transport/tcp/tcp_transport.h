// Listens and connects over IPv4 and IPv6. Hosts are literal addresses. Thread-safe.
#pragma once

#include <tensorcall/transport.h>

#include "core/os/event_loop.h"
#include "transport/socket_listener.h"

namespace tensorcall::transport {

// An empty host means every address of both families.
std::unique_ptr<Listener> listen_for_sockets(core::EventLoop& loop, const Endpoint& where,
                                             SocketListener::OnSocket on_socket);

class TcpTransport final : public Transport {
 public:
  explicit TcpTransport(core::EventLoop& loop) : loop_(loop) {}

  std::string name() const override { return "tcp"; }
  std::unique_ptr<Listener> listen(const Endpoint& where, OnAccept on_accept) override;
  void connect(const Endpoint& where, OnConnect on_connect) override;

  // Whether a refusal from `connect` says that the host is up and nothing listens on the port.
  static bool found_port_closed(std::string_view refusal);

 private:
  core::EventLoop& loop_;
};

}  // namespace tensorcall::transport
