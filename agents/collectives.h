// barrier, broadcast and all_gather. Thread-safe.
//
// All three are one exchange. A rank with a value waits until every other has asked for it, and then answers
// them all. So whoever waits for a value has a call in flight, which deadlines and heartbeats end as any
// other.
#pragma once

#include <cstdint>
#include <exception>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include <tensorcall/agent.h>

#include "agents/peers/roster.h"
#include "core/os/clock.h"
#include "rpc/engine.h"

namespace tensorcall::agents {

struct Collective {
  // Such as "barrier". All ranks must agree on it.
  std::string what;
  // Sorted and known to the roster, with this agent's among them.
  std::vector<int> ranks;
  int own_rank = 0;
  // The one rank with a value, or else all have one.
  std::optional<int> root;
  Duration timeout;
};

class Collectives {
 public:
  // It serves a function, so the engine must stop before this is destroyed.
  Collectives(rpc::Engine& engine, const Roster& roster);

  // Returns the values, by rank.
  std::vector<Value> run(const Caller& caller, const Collective& collective, const Value& own);

 private:
  class Replies;

  struct Ask {
    Responder<> responder;
    ServedCall call;
    std::string what;
  };
  // One collective, where there is a value to give.
  struct Meeting {
    std::map<int, Ask> asks;
    // Finished when there are `awaited` asks, or one for another collective.
    detail::Ref<detail::Pending> bell;
    std::size_t awaited = 0;
    std::string what;
  };
  // The collectives of one set of members, which each of them numbers alike.
  struct Series {
    std::uint64_t begun = 0;
    std::map<std::uint64_t, Meeting> meetings;
    std::exception_ptr last_failure;
  };

  std::uint64_t series_of(const std::vector<int>& ranks) const;
  void on_ask(Responder<> responder, std::uint64_t series, std::uint64_t number, std::string what);
  void await_asks(const Collective& collective, Meeting& meeting, core::Time deadline, Replies& replies);
  void answer(const Collective& collective, Series& series, std::uint64_t number, const Value& own,
              core::Time deadline, Replies& replies);

  const rpc::Engine& engine_;
  const Roster& roster_;
  std::mutex mutex_;
  std::map<std::uint64_t, Series> series_;
};

}  // namespace tensorcall::agents
