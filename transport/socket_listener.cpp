#include "transport/socket_listener.h"

#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <exception>

namespace tensorcall::transport {
namespace {

using namespace std::chrono_literals;

constexpr Duration kBurst = 20ms;
// For descriptors or memory to come free.
constexpr Duration kShortage = 100ms;

}  // namespace

// An agent has up to three listeners, so strangers get less than a fifth of the descriptors.
std::size_t most_unproved_connections() noexcept {
  rlimit descriptors{};
  ::getrlimit(RLIMIT_NOFILE, &descriptors);
  return std::clamp<std::size_t>(descriptors.rlim_cur / 16, 4, 256);
}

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
  if (waiting_ == 0) pause(kShortage);
}

// Newcomers wait in the kernel meanwhile, in order, where they cost this process nothing.
void SocketListener::pause(Duration duration) {
  loop_.cancel(waiting_);
  waiting_ = loop_.after(duration, [this] { watch(); });
}

void SocketListener::accept() {
  if (const core::Time now = core::Clock::now(); now >= burst_ends_) {
    burst_ends_ = now + kBurst;
    left_in_burst_ = most_unproved_connections() / 2;
  } else if (left_in_burst_ == 0) {
    return pause(burst_ends_ - now);
  }
  core::Descriptor socket = core::Descriptor::accept(socket_);
  if (!socket) {
    if (errno == EAGAIN || errno == ECONNABORTED) return;
    // Out of descriptors or memory. The socket stays readable, so only a pause keeps the loop from spinning.
    return pause(kShortage);
  }
  --left_in_burst_;
  try {
    on_socket_(std::move(socket));
  } catch (const std::exception&) {
    // The dialer sees the socket close, reports that, and tries its next transport.
  }
}

}  // namespace tensorcall::transport
