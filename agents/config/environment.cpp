// Options from the environment.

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
  return options;
}

}  // namespace tensorcall
