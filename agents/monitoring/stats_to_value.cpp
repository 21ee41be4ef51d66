#include "agents/monitoring/stats_to_value.h"

#include <tensorcall/convert.h>

#include "core/os/clock.h"
#include "serde/bytes/utf8.h"

namespace tensorcall::agents {
namespace {

template <std::size_t kCount>
Value by_name(const std::array<std::string_view, kCount>& names,
              const std::array<std::uint64_t, kCount>& counts) {
  std::vector<Value::Entry> entries;
  for (std::size_t i = 0; i != kCount; ++i) entries.emplace_back(names[i], counts[i]);
  return Value::dict(std::move(entries));
}

Value by_mode(const std::array<std::uint64_t, 3>& counts) {
  return by_name({"payload_only", "tensor_zip", "pickle"}, counts);
}

Value as_part(const CallStats::Direction& direction) {
  return Value::dict({{"payload_bytes", direction.payload_bytes},
                      {"wire_bytes", direction.wire_bytes},
                      {"messages", by_mode(direction.messages_by_mode)}});
}

Value as_part(const CallStats& calls) {
  const CallStats::Latency& latency = calls.latency;
  return Value::dict({{"calls", calls.calls},
                      {"errors", calls.errors},
                      {"in_flight", calls.in_flight},
                      {"oldest", core::seconds(calls.oldest)},
                      {"latency", Value::dict({{"p50", core::seconds(latency.p50)},
                                               {"p90", core::seconds(latency.p90)},
                                               {"p99", core::seconds(latency.p99)},
                                               {"max", core::seconds(latency.max)}})},
                      {"sent", as_part(calls.sent)},
                      {"received", as_part(calls.received)}});
}

Value as_part(const std::map<std::string, FunctionStats>& functions) {
  std::vector<Value::Entry> entries;
  entries.reserve(functions.size());
  for (const auto& [name, each] : functions) {
    entries.emplace_back(serde::readable(name), Value::dict({{"made", as_part(each.made)},
                                                             {"served", as_part(each.served)},
                                                             {"transports", Value::from(each.transports)}}));
  }
  return Value::dict(std::move(entries));
}

Value as_part(const PeerStats::Direction& direction) {
  return Value::dict({{"wire_bytes", direction.wire_bytes},
                      {"payload_bytes", direction.payload_bytes},
                      {"messages", by_mode(direction.messages_by_mode)},
                      {"cuda_tensors", by_name({"ipc", "given", "shared", "same_process", "host"},
                                               direction.cuda_tensors_by_path)}});
}

}  // namespace

Value as_value(const PeerStats& stats) {
  return Value::dict({{"transport", stats.transport},
                      {"refusals", Value::from(stats.refusals)},
                      {"lanes", Value::from(stats.lanes)},
                      {"sent", as_part(stats.sent)},
                      {"received", as_part(stats.received)},
                      {"failed_sends", stats.failed_sends},
                      {"made", as_part(stats.made)},
                      {"served", as_part(stats.served)},
                      {"functions", as_part(stats.functions)},
                      {"backlog_calls", stats.backlog_calls},
                      {"backlog_bytes", stats.backlog_bytes}});
}

Value as_value(const AgentStats& stats) {
  std::vector<Value::Entry> peers;
  peers.reserve(stats.peers.size());
  for (const auto& [rank, each] : stats.peers) peers.emplace_back(rank, as_value(each));
  return Value::dict({{"peers", Value::dict(std::move(peers))},
                      {"functions", as_part(stats.functions)},
                      {"queued_handlers", stats.queued_handlers},
                      {"running_handlers", stats.running_handlers},
                      {"waiting_handlers", stats.waiting_handlers},
                      {"kept_values", stats.kept_values},
                      {"held_bytes", stats.held_bytes},
                      {"host_pool_bytes", stats.host_pool_bytes},
                      {"shared_pool_bytes", stats.shared_pool_bytes},
                      {"cuda_pool_bytes", stats.cuda_pool_bytes}});
}

}  // namespace tensorcall::agents
