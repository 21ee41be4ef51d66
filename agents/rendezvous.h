// How the other ranks find rank 0. MASTER_PORT itself is usually taken by torchrun or by PyTorch's store, so
// rank 0 listens on the first free port of a short sequence, and the others try them all.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "agents/authenticator.h"

namespace tensorcall::agents {

// What both sides of a group's membership protocol work with.
struct Meeting {
  const Options& options;
  core::EventLoop& loop;
  std::shared_ptr<rpc::Engine> engine;
  std::shared_ptr<Transport> transport;
  std::shared_ptr<Authenticator> authenticator;
};

std::vector<std::uint16_t> rendezvous_ports(const Options& options);

// For rank 0. Throws JoinError if every port is taken.
std::unique_ptr<Listener> await_ranks(const Meeting& meeting, const Authenticator::OnAdmission& on_admission);

// For the others. Blocks until rank 0 is found. Throws JoinError or TimeoutError.
Admission find_rank_zero(const Meeting& meeting, core::Time deadline);

}  // namespace tensorcall::agents
