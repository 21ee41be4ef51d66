#include "agents/auth/handshake.h"

#include <array>

#include <fmt/core.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>

#include "core/os/system.h"
#include "serde/control/control.h"
#include "serde/control_types.h"

namespace tensorcall::agents {
namespace {

constexpr std::size_t kNonceBytes = 32;

std::string hmac(std::string_view key, std::string_view message) {
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned size = 0;
  if (HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()),
           reinterpret_cast<const unsigned char*>(message.data()), message.size(), digest.data(),
           &size) == nullptr) {
    throw Error("OpenSSL cannot compute HMAC-SHA256");
  }
  return {digest.begin(), digest.begin() + size};
}

template <class T>
T parse(std::string_view bytes) {
  return serde::from_thrift<T>(std::as_bytes(std::span(bytes)));
}

std::string greeting(const std::string& hello, const std::string& proof = {}) {
  wire::Greeting message;
  message.hello = hello;
  message.proof = proof;
  return serde::to_thrift(message);
}

std::string greeting_that_refuses(bool wire::Greeting::*reason) {
  wire::Greeting message;
  message.*reason = true;
  return serde::to_thrift(message);
}

}  // namespace

// The acceptor speaks first, so a dialer that is looking for rank 0 never writes to another program's port.
Handshake::Handshake(Role role, const Credentials& credentials, Purpose purpose, Approach approach)
    : role_(role),
      token_(credentials.token),
      group_(hmac("tensorcall group", credentials.group_id)),
      incarnation_(credentials.incarnation),
      approach_(std::move(approach)) {
  const Limits& limits = credentials.peer_limits.limits;
  wire::Hello hello;
  hello.wire_version = serde::kWireVersion;
  hello.nonce = core::random_bytes(kNonceBytes);
  hello.group = group_;
  hello.rank = credentials.rank;
  hello.credit_bytes = static_cast<std::int64_t>(credentials.peer_limits.credit_bytes);
  hello.max_message_bytes = static_cast<std::int64_t>(limits.max_message_bytes);
  hello.max_metadata_bytes = static_cast<std::int64_t>(limits.max_metadata_bytes);
  hello.max_tensors = static_cast<std::int64_t>(limits.max_tensors);
  hello.incarnation = static_cast<std::int64_t>(credentials.incarnation);
  hello.heartbeat_timeout_ns = credentials.peer_limits.heartbeat_timeout.count();
  hello.control = purpose == Purpose::control;
  hello.roster = purpose == Purpose::roster;
  hello.observer = purpose == Purpose::observing;
  hello.client = purpose == Purpose::client;
  hello.lane_of = static_cast<std::int64_t>(approach_.lane_of);
  hello.tls_is_automatic = approach_.tls_is_automatic;
  hello.local_host = approach_.local_host;
  hello.dialled_host = approach_.dialled.host;
  hello.dialled_port = approach_.dialled.port;
  own_hello_ = serde::to_thrift(hello);
  if (role_ == Role::acceptor) outgoing_ = greeting(approach_.tls ? minimal_hello() : own_hello_);
}

void Handshake::receive(std::string_view message) {
  const auto received = parse<wire::Greeting>(message);
  if (!std::exchange(has_negotiated_, true)) {
    negotiate(parse<wire::Hello>(received.hello));
    if (is_tls_due_) return;
  }
  if (role_ == Role::acceptor) {
    accept(received);
  } else if (peer_hello_.empty()) {
    answer(received);
  } else {
    if (received.misdirected) throw Relayed("rank 0 listens elsewhere, and takes no relayed connection");
    if (received.refused || !is_peers_proof(received.proof)) throw Mismatch(kWrongToken);
    done_ = true;
  }
}

bool Handshake::begin_tls() {
  if (!std::exchange(is_tls_due_, false)) return false;
  if (role_ == Role::acceptor) outgoing_ = greeting(own_hello_);
  return true;
}

void Handshake::accept(const wire::Greeting& received) {
  const auto offer = parse<wire::Hello>(received.hello);
  check(offer);
  take_hello(received.hello, offer);
  if (!is_peers_proof(received.proof)) {
    outgoing_ = greeting_that_refuses(&wire::Greeting::refused);
    throw Mismatch(kWrongToken);
  }
  const Endpoint dialled{offer.dialled_host, static_cast<std::uint16_t>(offer.dialled_port)};
  if (!approach_.tls && approach_.listens_at && !approach_.listens_at(dialled)) {
    outgoing_ = greeting_that_refuses(&wire::Greeting::misdirected);
    throw Relayed(fmt::format("a rank dialled {} port {}, and something there passed its handshake on",
                              dialled.host, dialled.port));
  }
  outgoing_ = greeting({}, proof_by(role_));
  done_ = true;
}

// Whoever has taken a dead member's port gets no proof to pass on to a live one.
void Handshake::answer(const wire::Greeting& received) {
  const auto offer = parse<wire::Hello>(received.hello);
  check(offer);
  take_hello(received.hello, offer);
  if (approach_.incarnation != 0 && peer_incarnation_ != approach_.incarnation)
    throw Stranger("another agent answered at that address");
  outgoing_ = greeting(own_hello_, proof_by(role_));
}

// Nothing in the offer is proved yet, so it can only end the handshake or add TLS. An end that wants TLS
// never goes on without, whatever it is told.
void Handshake::negotiate(const wire::Hello& offer) {
  check(offer);
  if (offer.tls != approach_.tls && !(offer.tls_is_automatic && approach_.tls_is_automatic)) {
    if (role_ == Role::dialer) outgoing_ = greeting(minimal_hello());
    throw Mismatch(fmt::format(
        "the peer {}: give tls (TENSORCALL_TLS) the same value on every member, or leave it unset on all",
        offer.tls ? "uses TLS, and this agent does not" : "does not use TLS, and this agent does"));
  }
  is_tls_due_ = approach_.tls = approach_.tls || offer.tls;
  if (is_tls_due_ && role_ == Role::dialer) outgoing_ = greeting(minimal_hello());
}

void Handshake::check(const wire::Hello& offer) {
  if (offer.group != group_) {
    throw Stranger(
        "another group listens there; if it should be this one, its MASTER_PORT, job id or group differs");
  }
  if (offer.wire_version == serde::kWireVersion) return;
  if (role_ == Role::dialer) outgoing_ = greeting(minimal_hello());
  throw Mismatch(
      fmt::format("the peer speaks wire version {}, and this agent {}: install the same release on both",
                  offer.wire_version, serde::kWireVersion));
}

void Handshake::take_hello(const std::string& hello, const wire::Hello& offer) {
  if (incarnation_ != 0 && static_cast<std::uint64_t>(offer.incarnation) == incarnation_)
    throw Stranger("the connection leads back to this agent");
  peer_hello_ = hello;
  peer_rank_ = offer.rank;
  peer_host_ = offer.local_host;
  peer_incarnation_ = static_cast<std::uint64_t>(offer.incarnation);
  lane_of_ = static_cast<std::uint64_t>(offer.lane_of);
  peer_purpose_ = lane_of_ != 0    ? Purpose::lane
                  : offer.client   ? Purpose::client
                  : offer.observer ? Purpose::observing
                  : offer.roster   ? Purpose::roster
                  : offer.control  ? Purpose::control
                                   : Purpose::calls;
  peer_limits_ = {static_cast<std::uint64_t>(offer.credit_bytes),
                  {.max_message_bytes = static_cast<std::uint64_t>(offer.max_message_bytes),
                   .max_metadata_bytes = static_cast<std::uint64_t>(offer.max_metadata_bytes),
                   .max_tensors = static_cast<std::uint64_t>(offer.max_tensors)},
                  Duration(offer.heartbeat_timeout_ns),
                  serde::function_id(own_hello_),
                  serde::function_id(peer_hello_)};
}

// As much of a Hello as tells whether two agents can talk at all.
std::string Handshake::minimal_hello() const {
  wire::Hello hello;
  hello.wire_version = serde::kWireVersion;
  hello.group = group_;
  hello.tls = approach_.tls;
  hello.tls_is_automatic = approach_.tls_is_automatic;
  return serde::to_thrift(hello);
}

// The nonces keep a proof from being replayed, and the role from being reflected.
std::string Handshake::proof_by(Role role) const {
  const std::string& acceptors = role_ == Role::acceptor ? own_hello_ : peer_hello_;
  const std::string& dialers = role_ == Role::acceptor ? peer_hello_ : own_hello_;
  const char* who = role == Role::acceptor ? "acceptor" : "dialer";
  return hmac(token_, fmt::format("tensorcall {} {}\n", who, acceptors.size()) + acceptors + dialers);
}

bool Handshake::is_peers_proof(const std::string& proof) const {
  const std::string expected = proof_by(role_ == Role::acceptor ? Role::dialer : Role::acceptor);
  return proof.size() == expected.size() &&
         CRYPTO_memcmp(proof.data(), expected.data(), expected.size()) == 0;
}

}  // namespace tensorcall::agents
