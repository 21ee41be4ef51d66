// How rank 0 and the other ranks first meet. MASTER_PORT itself is usually taken by torchrun or by PyTorch's
// store, so rank 0 listens on the first free port of a short sequence, and the others try them all. With a
// store, it listens anywhere and publishes where.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "agents/auth/authenticator.h"

namespace tensorcall::agents {

// What rank 0 and the other ranks need in order to find each other.
struct RendezvousContext {
  const Options& options;
  std::shared_ptr<rpc::Engine> engine;
  std::shared_ptr<Transport> transport;
  // Takes a Location's nonce.
  std::function<std::shared_ptr<Authenticator>(const std::string&)> make_authenticator;
};

struct Contact {
  HandshakeResult result;
  // The IP address at which rank 0 answered.
  std::string host;
};

// For rank 0. Throws JoinError if every port is taken, or another rank 0 is waiting.
std::unique_ptr<Listener> await_ranks(const RendezvousContext& rendezvous,
                                      const Authenticator::OnHandshake& on_handshake);

// For the others. Blocks until rank 0 is found. Throws JoinError or TimeoutError.
Contact find_rank_zero(const RendezvousContext& rendezvous, core::Time deadline);

}  // namespace tensorcall::agents
