// Many simulated clients on few workers, each of which loads only the data that it needs. Any thread may use
// these. See docs/federated.md.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include <tensorcall/agent.h>
#include <tensorcall/detail/export.h>
#include <tensorcall/training/tensor_dict.h>

namespace tensorcall::training {

// Client ids.
using Clients = std::vector<std::int64_t>;

// `count` of the clients 0 to `total` - 1, or all if there are no more, in rising order. The same arguments
// give the same result on every machine and in every release.
TENSORCALL_API Clients sample_clients(std::int64_t total, std::int64_t count, std::uint64_t seed,
                                      std::uint64_t round);
// The same among those that are available, in whatever order they are given.
TENSORCALL_API Clients sample_clients(Clients available, std::int64_t count, std::uint64_t seed,
                                      std::uint64_t round);

// Spreads clients, given with their sizes, over workers, given with the clients that they hold. A client goes
// to a worker that holds it unless that would take the worker a tenth past an even share.
TENSORCALL_API std::map<int, Clients> assign_clients(const std::map<std::int64_t, double>& sizes,
                                                     const std::map<int, Clients>& workers);

// One client's data.
struct Shard {
  Value data;
  std::uint64_t bytes = 0;
};

// Loads the shards of assigned clients ahead of need, on a thread of its own, and keeps those that fit.
class TENSORCALL_API ShardCache {
 public:
  ShardCache(std::function<Shard(std::int64_t client)> load, std::uint64_t budget_bytes);
  ShardCache(const ShardCache&) = delete;
  ShardCache& operator=(const ShardCache&) = delete;
  // Waits for a load that is running.
  ~ShardCache();

  // Replaces the clients that `get` may be asked for, in the order in which it will be. Room for a shard is
  // made before it is loaded: for its entry in `bytes`, or else for the largest so far.
  void assign(const Clients& clients, const std::vector<std::uint64_t>& bytes = {});
  // Waits for the shard, which counts as in use until the next `get`. Throws what the loader threw,
  // UsageError for a client that is not assigned or is larger than the budget, or TimeoutError.
  Value get(std::int64_t client, Duration timeout = kNoTimeout);

  // Both describe the shards in the cache: their clients in rising order, and their size.
  Clients held() const;
  std::uint64_t bytes() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

// A collective of `ranks`, by default the whole group. The lowest rank on each machine calls `load`, and all
// ranks there map one copy of the result. A write stays on the rank that makes it.
TENSORCALL_API TensorDict share_dataset(ProcessGroupAgent& agent, const std::function<TensorDict()>& load,
                                        const std::vector<int>& ranks = {},
                                        Duration timeout = std::chrono::minutes(10));

}  // namespace tensorcall::training
