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

 private:
  core::EventLoop& loop_;
};

}  // namespace tensorcall::transport
