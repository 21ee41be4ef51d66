// Options from the environment.

#include <fmt/core.h>

#include <tensorcall/error.h>
#include <tensorcall/options.h>

#include "agents/config/launchers.h"
#include "agents/config/variables.h"

namespace tensorcall {
namespace {

using agents::variables::read;
using agents::variables::timeout_in;

Options read_common() {
  Options options;
  read("TENSORCALL_TOKEN", options.token);
  read("TENSORCALL_TRANSPORTS", options.transports);
  read("TENSORCALL_TLS", options.tls);
  options.heartbeat_timeout = timeout_in("TENSORCALL_HEARTBEAT_TIMEOUT").value_or(options.heartbeat_timeout);
  read("TENSORCALL_SPIN", options.spin);
  read("TENSORCALL_OBSERVER_PORT", options.observer_port);
  read("TENSORCALL_LOG", options.log_level);
  return options;
}

// The ranks of a machine share the variable, so each takes a port of its own from there up.
int metrics_port_of_this_process() {
  int first = 0;
  read("TENSORCALL_METRICS_PORT", first);
  if (first == 0) return 0;
  const int local_rank = agents::rank_on_this_machine();
  if (first <= 65535 - local_rank) return first + local_rank;
  throw UsageError(fmt::format(
      "TENSORCALL_METRICS_PORT is {}, and this process adds its local rank, {}, but ports end at 65535",
      first, local_rank));
}

}  // namespace

Options Options::for_client() {
  Options options = read_common();
  options.join_timeout = std::chrono::seconds(10);
  return options;
}

Options Options::from_env() {
  Options options = read_common();
  read("TENSORCALL_ELASTIC", options.elastic);
  read("MASTER_ADDR", options.master_addr);
  read("MASTER_PORT", options.master_port);
  agents::read_launcher(options);
  read("TENSORCALL_RENDEZVOUS_PORT", options.rendezvous_port);
  read("TENSORCALL_RENDEZVOUS_FILE", options.rendezvous_file);
  read("TENSORCALL_NETWORK_INTERFACE", options.network_interface);
  read("TENSORCALL_PORT_RANGE", options.port_range);
  read("TENSORCALL_JOB_ID", options.job_id);
  read("TENSORCALL_FAILOVER", options.failover);
  read("TENSORCALL_DIAL_ONLY", options.dial_only);
  options.join_timeout = timeout_in("TENSORCALL_JOIN_TIMEOUT").value_or(options.join_timeout);
  options.eviction_timeout = timeout_in("TENSORCALL_EVICTION_TIMEOUT");
  read("TENSORCALL_TRACE", options.trace);
  options.metrics_port = metrics_port_of_this_process();
  read("TENSORCALL_METRICS_HOST", options.metrics_host);
  return options;
}

}  // namespace tensorcall
