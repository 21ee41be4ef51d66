// How the ranks of `tensorcall bench` form a group for each transport. A pair of ranks keeps the transport
// that it chose first, so one group cannot measure two.
#pragma once

#include <cstdio>
#include <string>
#include <vector>

#include <fmt/core.h>

#include <tensorcall/agent.h>
#include <tensorcall/detail/escaping.h>

namespace tensorcall::cli {

// Whether the command has to start its ranks itself.
inline bool is_alone(const Options& options) {
  return options.world_size == 1 || (options.rank < 0 && options.world_size < 0);
}

// An empty `named` means each that the options allow for memory on the host.
inline std::vector<std::string> transports_to_measure(const Options& options, const std::string& named) {
  std::vector<std::string> transports = named.empty() ? options.transports : std::vector{named};
  std::erase(transports, "cuda_ipc");
  return transports;
}

inline Options options_for(Options options, const std::string& transport) {
  options.job_id += "/bench/" + transport;
  // The job beside which it runs may have that port.
  options.metrics_port = 0;
  options.transports = {transport};
  // With TCP to fall back on, a refusal can be told from a lost peer.
  if (transport != "tcp") options.transports.emplace_back("tcp");
  return options;
}

// Call the peer first. This says why on standard error if the answer is no.
inline bool uses_transport(const ProcessGroupAgent& agent, int peer, const std::string& transport) {
  PeerStats stats = agent.stats(peer);
  if (stats.transport == transport) return true;
  fmt::print(stderr, "tensorcall: these ranks cannot use {}: {}\n", transport,
             detail::escaped(stats.refusals[transport]));
  return false;
}

}  // namespace tensorcall::cli
