// Accepts sockets on the event loop. Any thread may create and destroy it.
#pragma once

#include <functional>

#include <tensorcall/transport.h>

#include "core/event_loop.h"
#include "core/system.h"

namespace tensorcall::transport {

class SocketListener final : public Listener {
 public:
  // Gets each accepted socket, non-blocking. If it throws, that socket is closed.
  using OnSocket = std::function<void(core::Descriptor)>;

  // `socket` is bound already.
  SocketListener(core::EventLoop& loop, core::Descriptor socket, Endpoint endpoint, OnSocket on_socket);
  ~SocketListener() override;

  Endpoint endpoint() const override { return endpoint_; }

 private:
  void watch();
  void accept();

  core::EventLoop& loop_;
  core::Descriptor socket_;
  Endpoint endpoint_;
  OnSocket on_socket_;
  core::EventLoop::Id waiting_ = 0;
};

}  // namespace tensorcall::transport
