// One side of the exchange in which both ends of a connection prove the group's token. It only turns messages
// into messages; docs/wire-format.md has the steps. Not thread-safe.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include <tensorcall/error.h>
#include <tensorcall/transport.h>

#include "rpc/link/link.h"

namespace tensorcall::wire {
class Greeting;
class Hello;
}  // namespace tensorcall::wire

namespace tensorcall::agents {

inline constexpr const char* kWrongToken =
    "the peer has a different token. Set TENSORCALL_TOKEN to the same secret on every rank; without it, each "
    "user on each machine has a token file of their own";

enum class Role : std::uint8_t { acceptor, dialer };

// What a connection is for. The dialer says.
enum class Purpose : std::uint8_t { calls, control, observing, client, lane, roster };

struct Credentials {
  std::string token;
  // Agents with different ids ignore each other.
  std::string group_id;
  int rank = 0;
  rpc::PeerLimits peer_limits;
  std::uint64_t incarnation = 0;
};

// What one side knows of its connection beforehand.
struct Approach {
  // It is to go over to TLS before anything is proved.
  bool tls = false;
  // The user has left `tls` to the peer's address. A proxy can make only one end see the other as local, so
  // two such ends use TLS if either wants to.
  bool tls_is_automatic = false;
  std::string local_host;
  // For a dialer: where it has dialled, and whom, unless that is 0.
  Endpoint dialled;
  std::uint64_t incarnation = 0;
  // For the dialer of a lane: its own tag on the connection that this is a lane of.
  std::uint64_t lane_of = 0;
  // For an acceptor: whether it listens where a dialer has dialled. Unset means that a relay is welcome,
  // as it always is under TLS, where it gains nothing.
  std::function<bool(const Endpoint&)> listens_at;
};

class Handshake {
 public:
  // The peer is in the same group and cannot be admitted, so trying again is of no use.
  class Mismatch : public Error {
   public:
    using Error::Error;
  };

  // The peer is in another group, or is not the member that was dialled.
  class Stranger : public Error {
   public:
    using Error::Error;
  };

  // The dialer has the token, but something else has passed its messages on.
  class Relayed : public Error {
   public:
    using Error::Error;
  };

  Handshake(Role role, const Credentials& credentials, Purpose purpose = Purpose::calls,
            Approach approach = {});

  // Takes the peer's next message. Throws if the handshake has failed.
  void receive(std::string_view message);
  // What to send next. There may be something even after a failure: the reason, for the peer.
  std::optional<std::string> take_message() { return std::exchange(outgoing_, {}); }

  // True once, when the connection must go over to TLS. The messages that were taken before go in the clear.
  bool begin_tls();

  Role role() const noexcept { return role_; }
  const Endpoint& dialled() const noexcept { return approach_.dialled; }
  bool done() const noexcept { return done_; }
  // These are proved once it is done.
  int peer_rank() const noexcept { return peer_rank_; }
  std::uint64_t peer_incarnation() const noexcept { return peer_incarnation_; }
  Purpose peer_purpose() const noexcept { return peer_purpose_; }
  std::uint64_t lane_of() const noexcept { return lane_of_; }
  const rpc::PeerLimits& peer_limits() const noexcept { return peer_limits_; }
  const std::string& peer_host() const noexcept { return peer_host_; }

 private:
  void accept(const wire::Greeting& received);
  void answer(const wire::Greeting& received);
  void negotiate(const wire::Hello& offer);
  void check(const wire::Hello& offer);
  void take_hello(const std::string& hello, const wire::Hello& offer);
  std::string minimal_hello() const;
  std::string proof_by(Role role) const;
  bool is_peers_proof(const std::string& proof) const;

  const Role role_;
  const std::string token_;
  const std::string group_;
  const std::uint64_t incarnation_;
  Approach approach_;
  std::string own_hello_;
  std::string peer_hello_;
  std::optional<std::string> outgoing_;
  int peer_rank_ = -1;
  std::uint64_t peer_incarnation_ = 0;
  Purpose peer_purpose_ = Purpose::calls;
  std::uint64_t lane_of_ = 0;
  rpc::PeerLimits peer_limits_;
  std::string peer_host_;
  bool has_negotiated_ = false;
  bool is_tls_due_ = false;
  bool done_ = false;
};

}  // namespace tensorcall::agents
