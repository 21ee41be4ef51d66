#include "transport/shm/shm_transport.h"

#include <deque>

#include "transport/local_socket.h"
#include "transport/shm/slab_path.h"
#include "transport/socket_listener.h"

namespace tensorcall::transport {
namespace {

using namespace std::chrono_literals;
using core::Descriptor;

constexpr Duration kRingsTimeout = 20s;
constexpr Duration kPassingTimeout = kRingsTimeout / 2;

// All of a user's processes together may have only `ulimit -n` descriptors sent and not yet received. A large
// group that connects at once has more rings than that, so dialers may have to wait for theirs.
class ShmListener final : public Listener {
 public:
  ShmListener(core::EventLoop& loop, BoundSocket bound, std::shared_ptr<SharedMemory> memory,
              Transport::OnAccept on_accept)
      : loop_(loop), memory_(std::move(memory)), on_accept_(std::move(on_accept)) {
    socket_.emplace(loop, std::move(bound.socket), Endpoint{bound.name}, [this](Descriptor accepted) {
      // Memory is shared before the token is proved.
      if (!is_same_user(accepted)) return;
      dialers_.push_back({SideChannel(std::move(accepted)), core::after(kPassingTimeout)});
      if (dialers_.size() == 1) serve();
    });
  }

  ~ShmListener() override {
    socket_.reset();
    loop_.post_and_wait([this] { loop_.cancel(retry_); });
  }

  Endpoint endpoint() const override { return socket_->endpoint(); }

 private:
  struct Dialer {
    SideChannel channel;
    core::Time give_up;
  };

  // A dialer that is dropped sees its socket close, and tries its next transport.
  void serve() {
    for (; !dialers_.empty(); dialers_.pop_front()) {
      try {
        if (auto ring = ShmConnection::accept(std::move(dialers_.front().channel))) {
          on_accept_(std::make_unique<SlabPath>(std::move(ring), memory_));
        } else if (core::Clock::now() < dialers_.front().give_up) {
          retry_ = loop_.after(10ms, [this] { serve(); });
          return;
        }
      } catch (const std::exception&) {
        // There is no shared memory to be had.
      }
    }
  }

  core::EventLoop& loop_;
  const std::shared_ptr<SharedMemory> memory_;
  const Transport::OnAccept on_accept_;
  // These two are the loop thread's.
  std::deque<Dialer> dialers_;
  core::EventLoop::Id retry_ = 0;
  std::optional<SocketListener> socket_;
};

}  // namespace

std::unique_ptr<Listener> ShmTransport::listen(const Endpoint& /*where*/, OnAccept on_accept) {
  return std::make_unique<ShmListener>(loop_, bind_local(), memory_, std::move(on_accept));
}

void ShmTransport::connect(const Endpoint& where, OnConnect on_connect) {
  loop_.post([&loop = loop_, memory = memory_, name = where.host, on_connect = std::move(on_connect)] {
    std::shared_ptr<SideChannel> channel;
    try {
      channel = std::make_shared<SideChannel>(connect_local(name));
    } catch (const NobodyListensLocally& refusal) {
      return on_connect(nullptr, {refusal.what(), Refusal::Kind::nobody_listens_here});
    } catch (const std::exception& refusal) {
      return on_connect(nullptr, refusal.what());
    }
    loop.await(channel->descriptor(), core::EventLoop::Event::readable, kRingsTimeout,
               [channel, memory, on_connect](bool ready) {
                 if (!ready) return on_connect(nullptr, "the peer did not answer on its Unix socket");
                 std::unique_ptr<Connection> connection;
                 try {
                   connection = std::make_unique<SlabPath>(ShmConnection::dial(std::move(*channel)), memory);
                 } catch (const std::exception& refusal) {
                   return on_connect(nullptr, refusal.what());
                 }
                 on_connect(std::move(connection), {});
               });
  });
}

std::optional<Buffer> ShmTransport::allocate(std::size_t size) { return memory_->allocator.allocate(size); }

}  // namespace tensorcall::transport
