// barrier, broadcast and all_gather. Thread-safe.
//
// All three are one exchange. A rank with a value waits until every other has asked for it, and then answers
// them all. So whoever waits for a value has a call in flight, which heartbeats end as any other.
//
// Once one rank has given up on a collective, it fails at once on all the others, including those that come
// later. A rank that has fallen behind thus catches up, instead of waiting out each timeout in turn. An ask
// learns of that by being refused. A root makes no asks, so it probes the ranks that keep it waiting.
#pragma once

#include <memory>
#include <vector>

#include <tensorcall/agent.h>

#include "agents/collectives/broadcast_relay.h"
#include "agents/collectives/series_retirer.h"
#include "agents/collectives/series_table.h"

namespace tensorcall::agents {

class Collectives {
 public:
  // It serves functions, so the engine must stop before this is destroyed.
  Collectives(rpc::Engine& engine, const Roster& roster, Relay& relay);

  // Returns the values, by rank.
  std::vector<Value> run(const Caller& caller, const Collective& collective, const Value& own);
  // About once a second.
  void trim(const std::shared_ptr<PeerLinks>& peers) { retirer_.step(peers, table_.trim()); }
  std::vector<SeriesTable::Open> list_open() { return table_.list_open(); }
  // How many sets of members it remembers.
  std::size_t series_count() { return table_.size(); }

 private:
  class Exchange;

  const rpc::Engine& engine_;
  const Roster& roster_;
  SeriesTable table_;
  SeriesRetirer retirer_;
  BroadcastRelay broadcasts_;
};

}  // namespace tensorcall::agents
