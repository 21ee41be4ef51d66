// The agents of a scenario: a server and its clients, on loopback and otherwise with default options.
#pragma once

#include <string>

#include "bench/agent/scenarios.h"
#include "bench/harness/loopback.h"

namespace tensorcall::bench {

inline Options member_options(int rank, int clients, const std::string& transport, int port) {
  return {.rank = rank,
          .world_size = clients + 1,
          .master_addr = "127.0.0.1",
          .rendezvous_port = port,
          .transports = {transport}};
}

// `prepare` gets the agent and its address. It adds the functions, and announces that address.
template <class Prepare>
void run_server(int clients, const std::string& transport, Prepare prepare) {
  const cli::Descriptor reservation = tcp_socket();
  const int port = reserve_port(reservation);
  ProcessGroupAgent agent(member_options(kServer, clients, transport, port));
  prepare(agent, std::to_string(port));
  agent.join();
  agent.shutdown();
}

}  // namespace tensorcall::bench
