// Listens and connects over IPv4 and IPv6. Hosts are literal addresses. Thread-safe.
#pragma once

#include <tensorcall/transport.h>

#include "core/event_loop.h"

namespace tensorcall::transport {

class TcpTransport final : public Transport {
 public:
  explicit TcpTransport(core::EventLoop& loop) : loop_(loop) {}

  std::string name() const override { return "tcp"; }
  // An empty host means every address of both families.
  std::unique_ptr<Listener> listen(const Endpoint& where, OnAccept on_accept) override;
  void connect(const Endpoint& where, OnConnect on_connect) override;

  // Whether a refusal from `connect` says that the host is up and nothing listens on the port.
  static bool found_port_closed(std::string_view refusal);

 private:
  core::EventLoop& loop_;
};

}  // namespace tensorcall::transport
