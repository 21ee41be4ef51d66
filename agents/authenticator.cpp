#include "agents/authenticator.h"

#include <optional>

#include "rpc/channel.h"
#include "transport/tcp/tcp_transport.h"

namespace tensorcall::agents {
namespace {

using namespace std::chrono_literals;

constexpr Duration kHandshakeTimeout = 20s;
// All that a stranger can make this process allocate.
constexpr Limits kHandshakeLimits{.max_message_bytes = 4096, .max_metadata_bytes = 4096, .max_tensors = 0};

}  // namespace

// Runs one handshake on the leading thread.
class Authenticator::Attempt final : public rpc::Source, public std::enable_shared_from_this<Attempt> {
 public:
  Attempt(const std::shared_ptr<Authenticator>& owner, Role role, Purpose purpose, OnAdmission on_admission)
      : owner_(owner),
        handshake_(role, owner->credentials_, purpose),
        on_admission_(std::move(on_admission)) {}

  void start(const std::shared_ptr<rpc::Poller>& poller, std::unique_ptr<Connection> connection) {
    std::unique_lock lock(mutex_);
    if (ended_) return;
    channel_.emplace(poller, weak_from_this(), std::move(connection));
    lock.unlock();
    poll(Cause::woken);
  }

  Duration poll(Cause cause) noexcept override {
    std::unique_lock lock(mutex_);
    if (!channel_) return Duration::zero();
    Admission admission;
    try {
      if (!advance(cause == Cause::descriptor_ready)) return Duration::zero();
      admission = {channel_->release(), handshake_.peer_rank(), handshake_.peer_terms(),
                   handshake_.peer_incarnation(), handshake_.peer_purpose()};
    } catch (const Handshake::Mismatch& mismatch) {
      admission = {.refusal = mismatch.what(), .final = true};
    } catch (const Handshake::Stranger& stranger) {
      admission = {.refusal = std::string("the handshake failed: ") + stranger.what(), .is_absent = true};
    } catch (const std::exception& error) {
      admission.refusal = std::string("the handshake failed: ") + error.what();
    }
    end(lock, std::move(admission));
    return Duration::zero();
  }

  void give_up(const char* reason) {
    std::unique_lock lock(mutex_);
    if (!ended_) end(lock, {.refusal = reason});
  }

 private:
  // Returns whether the handshake is done. What the peer sends after it stays in the connection.
  bool advance(bool ready) {
    rpc::Channel& channel = *channel_;
    if (ready) channel->on_ready();
    std::vector<Frame> written;
    channel->flush(written);
    send_next();
    while (!handshake_.done()) {
      Frame frame;
      if (channel->receive(frame, {kHandshakeLimits}) != Connection::Step::frame) {
        channel.arm();
        return false;
      }
      try {
        handshake_.receive({reinterpret_cast<const char*>(frame.head.data()), frame.head.size()});
      } catch (const Handshake::Mismatch&) {
        send_next();
        throw;
      }
      send_next();
    }
    return true;
  }

  void send_next() {
    const auto message = handshake_.take_message();
    if (!message) return;
    Frame frame;
    frame.head.append(std::as_bytes(std::span(*message)));
    (*channel_)->send(frame, false);
  }

  void end(std::unique_lock<std::mutex>& lock, Admission admission) {
    ended_ = true;
    channel_.reset();
    lock.unlock();
    if (const auto owner = owner_.lock()) {
      on_admission_(std::move(admission));
      owner->forget(shared_from_this());
    }
  }

  const std::weak_ptr<Authenticator> owner_;
  std::mutex mutex_;
  Handshake handshake_;
  const OnAdmission on_admission_;
  std::optional<rpc::Channel> channel_;
  bool ended_ = false;
};

Authenticator::Authenticator(std::shared_ptr<rpc::Engine> engine, core::EventLoop& loop,
                             Credentials credentials)
    : engine_(std::move(engine)), loop_(loop), credentials_(std::move(credentials)) {}

std::unique_ptr<Listener> Authenticator::listen(Transport& transport, const Endpoint& where,
                                                OnAdmission on_admission) {
  const OnAdmission if_admitted = [engine = engine_,
                                   on_admission = std::move(on_admission)](Admission admission) {
    if (admission.connection) return on_admission(std::move(admission));
    // Ranks of other groups knock and leave as they look for their own rank 0.
    engine->logger().log(admission.final ? LogLevel::warning : LogLevel::debug, "refused a connection: {}",
                         admission.refusal);
  };
  return transport.listen(where,
                          [self = shared_from_this(), if_admitted](std::unique_ptr<Connection> connection) {
                            self->begin(std::move(connection), Role::acceptor, Purpose::calls, if_admitted);
                          });
}

void Authenticator::connect(Transport& transport, const Endpoint& where, Purpose purpose,
                            OnAdmission on_admission) {
  if (const std::lock_guard lock(mutex_); closed_) return;
  transport.connect(where, [weak = weak_from_this(), purpose, on_admission = std::move(on_admission)](
                               std::unique_ptr<Connection> connection, std::string refusal) {
    const auto self = weak.lock();
    if (!self) return;
    const bool is_absent = transport::TcpTransport::found_port_closed(refusal);
    if (!connection) return on_admission({.refusal = std::move(refusal), .is_absent = is_absent});
    self->begin(std::move(connection), Role::dialer, purpose, on_admission);
  });
}

void Authenticator::close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  const auto dropped = std::exchange(attempts_, {});
  lock.unlock();
}

void Authenticator::begin(std::unique_ptr<Connection> connection, Role role, Purpose purpose,
                          OnAdmission on_admission) {
  const auto attempt = std::make_shared<Attempt>(shared_from_this(), role, purpose, std::move(on_admission));
  {
    const std::lock_guard lock(mutex_);
    if (closed_) return;
    attempts_.insert(attempt);
    loop_.post([&loop = loop_, weak = std::weak_ptr(attempt)] {
      loop.after(kHandshakeTimeout, [weak] {
        if (const auto late = weak.lock()) late->give_up("the peer did not finish the handshake");
      });
    });
  }
  attempt->start(engine_->poller(), std::move(connection));
}

void Authenticator::forget(const std::shared_ptr<Attempt>& attempt) {
  const std::lock_guard lock(mutex_);
  attempts_.erase(attempt);
}

}  // namespace tensorcall::agents
