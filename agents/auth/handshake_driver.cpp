#include "agents/auth/handshake_driver.h"

#include "transport/tcp/tls_connection.h"

namespace tensorcall::agents {
namespace {

// All that a stranger can make this process allocate.
constexpr Limits kLimits{.max_message_bytes = 4096, .max_metadata_bytes = 4096, .max_tensors = 0};
// And read: a stream may go on for ever without completing a frame.
constexpr std::uint64_t kMostBytes = 8192;

std::string failed(const std::exception& error) {
  return std::string("the handshake failed: ") + error.what();
}

}  // namespace

HandshakeDriver::HandshakeDriver(std::shared_ptr<rpc::Poller> poller, Handshake handshake,
                                 std::shared_ptr<const transport::TlsKey> tls_key, OnEnd on_end)
    : poller_(std::move(poller)),
      tls_key_(std::move(tls_key)),
      on_end_(std::move(on_end)),
      handshake_(std::move(handshake)) {}

// It reads nothing, because this may be the event loop, which must not hand a connection to a link.
void HandshakeDriver::start(std::unique_ptr<Connection> connection) {
  std::unique_lock lock(mutex_);
  if (ended_) return;
  run(lock, [&] {
    connection_.emplace(poller_, weak_from_this(), std::move(connection));
    send_next();
    connection_->arm();
    return false;
  });
}

void HandshakeDriver::reject(const char* reason) {
  std::unique_lock lock(mutex_);
  if (!ended_) end(lock, {.refusal = reason});
}

rpc::Pollable::Found HandshakeDriver::poll(Cause cause) noexcept {
  std::unique_lock lock(mutex_);
  if (connection_) run(lock, [&] { return advance(cause); });
  return Found::nothing;
}

// `work` returns whether the handshake is done.
template <class Work>
void HandshakeDriver::run(std::unique_lock<std::mutex>& lock, Work work) {
  HandshakeResult result;
  try {
    if (!work()) return;
    result = {connection_->release(),        handshake_.peer_rank(),    handshake_.peer_limits(),
              handshake_.peer_incarnation(), handshake_.peer_purpose(), handshake_.peer_host(),
              handshake_.lane_of()};
    if (handshake_.role() == Role::dialer) result.dialled = handshake_.dialled();
  } catch (const Handshake::Mismatch& mismatch) {
    result = {.refusal = mismatch.what(), .final = true};
  } catch (const transport::TlsStream::WrongKey&) {
    result = {.refusal = kWrongToken, .final = true};
  } catch (const Handshake::Stranger& stranger) {
    result = {.refusal = failed(stranger), .kind = Refusal::Kind::nobody_listens};
  } catch (const Handshake::Relayed& relayed) {
    result = {.refusal = relayed.what(), .was_relayed = true};
  } catch (const PeerLostError& lost) {
    result = {.refusal = failed(lost), .was_dropped = has_spoken_};
  } catch (const std::exception& error) {
    result.refusal = failed(error);
  }
  end(lock, std::move(result));
}

// What the peer sends after the handshake stays in the connection.
bool HandshakeDriver::advance(Cause cause) {
  connection_->on_wakeup(cause);
  std::vector<Frame> written;
  (*connection_)->flush(written);
  while (!handshake_.done()) {
    Frame frame;
    if ((*connection_)->receive(frame, {kLimits}) != Connection::Step::frame) {
      // A dialer may well get calls together with the last message.
      if (handshake_.role() == Role::acceptor && (*connection_)->traffic().received > kMostBytes)
        throw Error("the peer sent more than a handshake takes");
      connection_->arm();
      return false;
    }
    take(frame);
  }
  return true;
}

void HandshakeDriver::take(const Frame& frame) {
  try {
    handshake_.receive({reinterpret_cast<const char*>(frame.head.data()), frame.head.size()});
  } catch (const Error&) {
    send_next();
    throw;
  }
  has_spoken_ = true;
  send_next();
  if (!handshake_.begin_tls()) return;
  go_over_to_tls();
  send_next();
}

void HandshakeDriver::send_next() {
  const auto message = handshake_.take_message();
  if (!message) return;
  Frame frame;
  frame.head.append(std::as_bytes(std::span(*message)));
  (*connection_)->send(frame, false);
}

// The dialer is the client, so that a stranger who only connects gets nothing to test guesses against.
void HandshakeDriver::go_over_to_tls() {
  using transport::TlsRole;
  const std::unique_ptr<Connection> plain = connection_->release();
  connection_.emplace(poller_, weak_from_this(),
                      std::make_unique<transport::TlsConnection>(
                          std::move(dynamic_cast<transport::TcpConnection&>(*plain)), tls_key_,
                          handshake_.role() == Role::dialer ? TlsRole::client : TlsRole::server));
}

void HandshakeDriver::end(std::unique_lock<std::mutex>& lock, HandshakeResult result) {
  ended_ = true;
  connection_.reset();
  lock.unlock();
  on_end_(shared_from_this(), std::move(result));
}

}  // namespace tensorcall::agents
