// Accepts sockets on the event loop. Any thread may create and destroy it.
#pragma once

#include <cstddef>
#include <functional>

#include <tensorcall/transport.h>

#include "core/os/clock.h"
#include "core/os/event_loop.h"
#include "core/os/system.h"

namespace tensorcall::transport {

// How many of one listener's connections may be open before they have proved anything. A SocketListener
// takes 20 ms or more to accept that many, so that no crowd pushes one out before it can answer.
std::size_t most_unproved_connections() noexcept;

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
  void pause(Duration duration);
  void accept();

  core::EventLoop& loop_;
  core::Descriptor socket_;
  Endpoint endpoint_;
  OnSocket on_socket_;
  core::EventLoop::Id waiting_ = 0;
  core::Time burst_ends_;
  std::size_t left_in_burst_ = 0;
};

}  // namespace tensorcall::transport
