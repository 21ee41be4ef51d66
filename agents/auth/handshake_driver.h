// Carries the messages of one Handshake over its connection, and switches that to TLS when the handshake
// asks. It runs on the thread that polls. Thread-safe.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include <tensorcall/transport.h>

#include "agents/auth/handshake.h"
#include "agents/auth/handshake_limiter.h"
#include "rpc/progress/polled_connection.h"

namespace tensorcall::transport {
class TlsKey;
}  // namespace tensorcall::transport

namespace tensorcall::agents {

struct HandshakeResult {
  // Null if the handshake failed.
  std::unique_ptr<Connection> connection;
  int rank = -1;
  rpc::PeerLimits peer_limits;
  std::uint64_t incarnation = 0;
  Purpose purpose = Purpose::calls;
  // The peer's address as the peer knows it, unless that is loopback.
  std::string peer_host;
  std::uint64_t lane_of = 0;
  // Unset for the acceptor.
  std::optional<Endpoint> dialled;

  std::string refusal;
  // Trying again is of no use.
  bool final = false;
  // An agent of another group counts as nobody.
  Refusal::Kind kind = Refusal::Kind::other;
  // The peer began the handshake and hung up, as it does when it has too many or this one has timed out.
  bool was_dropped = false;
  bool was_relayed = false;
};

class HandshakeDriver final : public rpc::Pollable,
                              public HandshakeLimiter::PendingHandshake,
                              public std::enable_shared_from_this<HandshakeDriver> {
 public:
  // Called once, without locks.
  using OnEnd = std::function<void(const std::shared_ptr<HandshakeDriver>&, HandshakeResult)>;

  // `tls_key` is for a handshake that asks for TLS, whose connection must be a TcpConnection.
  HandshakeDriver(std::shared_ptr<rpc::Poller> poller, Handshake handshake,
                  std::shared_ptr<const transport::TlsKey> tls_key, OnEnd on_end);

  void start(std::unique_ptr<Connection> connection);
  bool has_spoken() const noexcept override { return has_spoken_; }
  void reject(const char* reason) override;
  Found poll(Cause cause) noexcept override;

 private:
  template <class Work>
  void run(std::unique_lock<std::mutex>& lock, Work work);
  bool advance(Cause cause);
  void take(const Frame& frame);
  void send_next();
  void go_over_to_tls();
  void end(std::unique_lock<std::mutex>& lock, HandshakeResult result);

  const std::shared_ptr<rpc::Poller> poller_;
  const std::shared_ptr<const transport::TlsKey> tls_key_;
  const OnEnd on_end_;

  std::mutex mutex_;
  Handshake handshake_;
  std::optional<rpc::PolledConnection> connection_;
  bool ended_ = false;
  std::atomic<bool> has_spoken_ = false;
};

}  // namespace tensorcall::agents
