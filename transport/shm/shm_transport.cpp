#include "transport/shm/shm_transport.h"

#include "transport/local_socket.h"
#include "transport/shm/shm_connection.h"
#include "transport/socket_listener.h"

namespace tensorcall::transport {
namespace {

using namespace std::chrono_literals;
using core::Descriptor;

constexpr Duration kConnectTimeout = 20s;

}  // namespace

std::unique_ptr<Listener> ShmTransport::listen(const Endpoint& /*where*/, OnAccept on_accept) {
  auto [socket, name] = bind_local();
  return std::make_unique<SocketListener>(
      loop_, std::move(socket), Endpoint{name},
      [pools = pools_, on_accept = std::move(on_accept)](Descriptor accepted) {
        // Memory is shared before the token is proved.
        if (is_same_user(accepted)) on_accept(ShmConnection::accept(SideChannel(std::move(accepted)), pools));
      });
}

void ShmTransport::connect(const Endpoint& where, OnConnect on_connect) {
  loop_.post([&loop = loop_, pools = pools_, name = where.host, on_connect = std::move(on_connect)] {
    std::shared_ptr<SideChannel> channel;
    try {
      channel = std::make_shared<SideChannel>(connect_local(name));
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

std::optional<Buffer> ShmTransport::allocate(std::size_t size) { return pools_->allocator.allocate(size); }

void ShmTransport::trim() {
  pools_->copies.trim();
  pools_->allocator.trim();
  pools_->gifts.trim();
}

}  // namespace tensorcall::transport
