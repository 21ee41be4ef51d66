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

Attempt::Attempt(std::shared_ptr<rpc::Poller> poller, Handshake handshake,
                 std::shared_ptr<const transport::TlsKey> tls_key, OnEnd on_end)
    : poller_(std::move(poller)),
      tls_key_(std::move(tls_key)),
      on_end_(std::move(on_end)),
      handshake_(std::move(handshake)) {}

// It reads nothing, because this may be the event loop, which must not hand a connection to a link.
void Attempt::start(std::unique_ptr<Connection> connection) {
  std::unique_lock lock(mutex_);
  if (ended_) return;
  run(lock, [&] {
    channel_.emplace(poller_, weak_from_this(), std::move(connection));
    send_next();
    channel_->arm();
    return false;
  });
}

void Attempt::turn_away(const char* reason) {
  std::unique_lock lock(mutex_);
  if (!ended_) end(lock, {.refusal = reason});
}

Duration Attempt::poll(Cause cause) noexcept {
  std::unique_lock lock(mutex_);
  if (channel_) run(lock, [&] { return advance(cause == Cause::descriptor_ready); });
  return Duration::zero();
}

// `work` returns whether the handshake is done.
template <class Work>
void Attempt::run(std::unique_lock<std::mutex>& lock, Work work) {
  Admission admission;
  try {
    if (!work()) return;
    admission = {channel_->release(),           handshake_.peer_rank(),    handshake_.peer_terms(),
                 handshake_.peer_incarnation(), handshake_.peer_purpose(), handshake_.peer_host()};
  } catch (const Handshake::Mismatch& mismatch) {
    admission = {.refusal = mismatch.what(), .final = true};
  } catch (const transport::TlsStream::WrongKey&) {
    admission = {.refusal = kWrongToken, .final = true};
  } catch (const Handshake::Stranger& stranger) {
    admission = {.refusal = failed(stranger), .is_absent = true};
  } catch (const Handshake::Relayed& relayed) {
    admission = {.refusal = relayed.what(), .was_relayed = true};
  } catch (const PeerLostError& lost) {
    admission = {.refusal = failed(lost), .was_dropped = has_spoken_};
  } catch (const std::exception& error) {
    admission.refusal = failed(error);
  }
  end(lock, std::move(admission));
}

// What the peer sends after the handshake stays in the connection.
bool Attempt::advance(bool ready) {
  if (ready) (*channel_)->on_ready();
  std::vector<Frame> written;
  (*channel_)->flush(written);
  while (!handshake_.done()) {
    Frame frame;
    if ((*channel_)->receive(frame, {kLimits}) != Connection::Step::frame) {
      // A dialer may well get calls together with the last message.
      if (handshake_.role() == Role::acceptor && (*channel_)->traffic().received > kMostBytes)
        throw Error("the peer sent more than a handshake takes");
      channel_->arm();
      return false;
    }
    take(frame);
  }
  return true;
}

void Attempt::take(const Frame& frame) {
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

void Attempt::send_next() {
  const auto message = handshake_.take_message();
  if (!message) return;
  Frame frame;
  frame.head.append(std::as_bytes(std::span(*message)));
  (*channel_)->send(frame, false);
}

// The dialer is the client, so that a stranger who only connects gets nothing to test guesses against.
void Attempt::go_over_to_tls() {
  using transport::TlsRole;
  const std::unique_ptr<Connection> plain = channel_->release();
  channel_.emplace(poller_, weak_from_this(),
                   std::make_unique<transport::TlsConnection>(
                       std::move(dynamic_cast<transport::TcpConnection&>(*plain)), tls_key_,
                       handshake_.role() == Role::dialer ? TlsRole::client : TlsRole::server));
}

void Attempt::end(std::unique_lock<std::mutex>& lock, Admission admission) {
  ended_ = true;
  channel_.reset();
  lock.unlock();
  on_end_(shared_from_this(), std::move(admission));
}

}  // namespace tensorcall::agents
