// Where an agent listens: on which address and which ports, for calls and for the rendezvous.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "agents/auth/authenticator.h"

namespace tensorcall::agents {

using Ports = std::vector<std::uint16_t>;

// Empty means every address.
std::string call_host(const Options& options);
std::string rendezvous_host(const Options& options);
// Those of the interfaces that the user has named after the first. Only lanes come there.
std::vector<std::string> further_hosts(const Options& options);

// In the order in which to try them. Port 0 lets the system pick.
Ports call_ports(const Options& options);
Ports rendezvous_ports(const Options& options);
// Beside one of those. It is all that a Kubernetes Service for PyTorch's RPC has to pass on.
bool waits_on_master_port(const Options& options);
// Where rank 0 takes observers. The rendezvous port is freed after `join`, for the next group.
Ports observer_ports(const Options& options);

// Throws the last port's error if all fail.
std::unique_ptr<Listener> listen_on_first_free(Authenticator& authenticator, Transport& transport,
                                               const std::string& host, const Ports& ports,
                                               const Authenticator::OnHandshake& on_handshake);

// Says that `port_range` is used up, and what to do about it.
std::string describe_full_range(const Options& options, std::string_view reason);

}  // namespace tensorcall::agents
