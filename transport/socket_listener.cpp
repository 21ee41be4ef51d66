#include "transport/socket_listener.h"

#include <sys/socket.h>

#include <exception>

namespace tensorcall::transport {

using namespace std::chrono_literals;

SocketListener::SocketListener(core::EventLoop& loop, core::Descriptor socket, Endpoint endpoint,
                               OnSocket on_socket)
    : loop_(loop),
      socket_(std::move(socket)),
      endpoint_(std::move(endpoint)),
      on_socket_(std::move(on_socket)) {
  core::check(::listen(socket_.get(), SOMAXCONN), "cannot listen");
  // Waits, because a destructor on the loop's thread would otherwise come first.
  loop_.post_and_wait([this] { watch(); });
}

SocketListener::~SocketListener() {
  loop_.post_and_wait([this] { loop_.cancel(waiting_); });
}

void SocketListener::watch() {
  waiting_ = loop_.watch(socket_.get(), core::EventLoop::Event::readable, [this] { accept(); });
}

void SocketListener::accept() {
  core::Descriptor socket = core::Descriptor::accept(socket_);
  if (!socket) {
    if (errno == EAGAIN || errno == ECONNABORTED) return;
    // Out of descriptors or memory. The socket stays readable, so only a pause keeps the loop from spinning.
    loop_.cancel(waiting_);
    waiting_ = loop_.after(100ms, [this] { watch(); });
    return;
  }
  try {
    on_socket_(std::move(socket));
  } catch (const std::exception&) {
    // The dialer sees the socket close, reports that, and tries its next transport.
  }
}

}  // namespace tensorcall::transport
