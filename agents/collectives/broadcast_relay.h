// Takes a broadcast's large value through the relay. Thread-safe.
//
// The root calls each rank that has asked with the value and a random token, and then answers the ask with
// that token. So a failure reaches a rank through its ask, as any other does.
#pragma once

#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "agents/collectives/series_table.h"
#include "agents/relay/relay.h"

namespace tensorcall::agents {

class BroadcastRelay {
 public:
  // A series, and a sequence number in it.
  using Key = std::pair<std::uint64_t, std::uint64_t>;

  // Takes what is relayed to this rank for one collective. It must exist before the rank asks.
  class Inbox {
   public:
    Inbox(BroadcastRelay& owner, Key key);
    Inbox(const Inbox&) = delete;
    Inbox& operator=(const Inbox&) = delete;
    ~Inbox();

    // The value that the root's answer stands for, which may be the answer itself.
    Value value_for(Value answer);

   private:
    friend class BroadcastRelay;

    BroadcastRelay& owner_;
    const Key key_;
    // By token.
    std::map<std::string, Value> values_;
  };

  // It serves a function, so the engine must stop before this is destroyed.
  BroadcastRelay(rpc::Engine& engine, Relay& relay);

  // Answers the asks. Returns when the value may change: once every rank that shows signs of life has it, or
  // at the deadline.
  void answer(Key key, SeriesTable::Asks asks, const Value& value, core::Time deadline);

 private:
  struct Delivery {
    std::shared_ptr<rpc::Link> link;
    SeriesTable::Signal answered;
    detail::Ref<rpc::Call> ping;
  };

  Relay::Started start(Key key, const SeriesTable::Asks& asks, std::string& token, const Value& value);
  static Delivery answer_after(rpc::Call& call, Responder<> responder, const std::string& token);
  void await(std::vector<Delivery> deliveries, core::Time deadline) const;

  rpc::Engine& engine_;
  Relay& relay_;
  std::mutex mutex_;
  std::map<Key, Inbox*> inboxes_;
};

}  // namespace tensorcall::agents
