#include "transport/shm/shm_transport.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstddef>

#include "transport/shm/shm_connection.h"
#include "transport/socket_listener.h"

namespace tensorcall::transport {
namespace {

using namespace std::chrono_literals;
using core::Descriptor;

constexpr Duration kConnectTimeout = 20s;

Descriptor open_socket() {
  Descriptor socket = Descriptor::socket(AF_UNIX, SOCK_SEQPACKET);
  core::check(socket.get(), "cannot open a Unix socket");
  return socket;
}

// The leading zero byte makes the name abstract: it is in no file system, and goes with its socket.
core::SocketAddress abstract_address(const std::string& name) {
  core::SocketAddress address;
  auto* local = reinterpret_cast<sockaddr_un*>(address.get());
  local->sun_family = AF_UNIX;
  const std::size_t length = name.copy(local->sun_path + 1, sizeof local->sun_path - 1);
  address.size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  return address;
}

// Abstract sockets have no permissions, and memory is shared before the token is proved.
void require_same_user(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  core::check(::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size), "cannot identify the peer");
  if (peer.uid != ::geteuid()) throw Error("the peer runs as another user");
}

Descriptor connect_socket(const std::string& name) {
  Descriptor socket = open_socket();
  const core::SocketAddress address = abstract_address(name);
  if (::connect(socket.get(), address.get(), address.size) != 0) {
    if (errno != ECONNREFUSED) core::throw_system_error("cannot connect to the peer's Unix socket");
    throw Error("the peer is on another machine or in another network namespace, or has exited");
  }
  require_same_user(socket);
  return socket;
}

}  // namespace

std::unique_ptr<Listener> ShmTransport::listen(const Endpoint& /*where*/, OnAccept on_accept) {
  const std::string name = "tensorcall-" + core::random_hex(16);
  Descriptor socket = open_socket();
  const core::SocketAddress address = abstract_address(name);
  core::check(::bind(socket.get(), address.get(), address.size), "cannot bind a Unix socket");
  return std::make_unique<SocketListener>(
      loop_, std::move(socket), Endpoint{name},
      [pools = pools_, on_accept = std::move(on_accept)](Descriptor accepted) {
        require_same_user(accepted);
        on_accept(ShmConnection::accept(SideChannel(std::move(accepted)), pools));
      });
}

void ShmTransport::connect(const Endpoint& where, OnConnect on_connect) {
  loop_.post([&loop = loop_, pools = pools_, name = where.host, on_connect = std::move(on_connect)] {
    std::shared_ptr<SideChannel> channel;
    try {
      channel = std::make_shared<SideChannel>(connect_socket(name));
    } catch (const std::exception& refusal) {
      return on_connect(nullptr, refusal.what());
    }
    loop.await(channel->descriptor(), core::EventLoop::Event::readable, kConnectTimeout,
               [channel, pools, on_connect](bool ready) {
                 if (!ready) return on_connect(nullptr, "the peer did not answer on its Unix socket");
                 std::unique_ptr<Connection> connection;
                 try {
                   connection = ShmConnection::dial(std::move(*channel), pools);
                 } catch (const std::exception& refusal) {
                   return on_connect(nullptr, refusal.what());
                 }
                 on_connect(std::move(connection), {});
               });
  });
}

std::optional<Buffer> ShmTransport::allocate(std::size_t size) {
  auto hold = size >= SlabPool::kSmallest ? pools_->gifts.acquire(size) : detail::Ref<SlabHold>();
  if (!hold) return std::nullopt;
  const std::byte* data = hold->slab()->data();
  return Buffer(data, size, std::move(hold));
}

void ShmTransport::trim() {
  pools_->copies.trim();
  pools_->gifts.trim();
}

}  // namespace tensorcall::transport
