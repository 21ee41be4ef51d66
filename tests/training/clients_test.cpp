#include <numeric>
#include <set>

#include <tensorcall/training/clients.h>

#include "tests/agents/support.h"
#include "training/random.h"

namespace tensorcall::test {
namespace {

using testing::ElementsAre;
using training::Clients;
using training::Shard;
using training::ShardCache;

// Shards that count their own bytes for as long as they exist.
class CountedShards {
 public:
  Shard load(Int client, std::uint64_t size) {
    static const char kByte = 0;
    peak = std::max<std::uint64_t>(peak, alive_ += size);
    ++loads;
    const std::shared_ptr<const void> owner(&kByte, [this, size](const void*) { alive_ -= size; });
    return {Value::tuple({client, Bytes(Buffer::adopt(&kByte, 1, owner))}), size};
  }

  std::atomic<std::uint64_t> peak = 0;
  std::atomic<int> loads = 0;

 private:
  std::atomic<std::uint64_t> alive_ = 0;
};

TEST(Cache, LoadsAheadAsFarAsTheBudgetGoesAndKeepsWhatItCan) {
  CountedShards shards;
  ShardCache cache([&](Int client) { return shards.load(client, 10); }, 35);
  cache.assign({5, 4, 3, 2});
  EXPECT_TRUE(eventually([&] { return cache.held() == Clients{3, 4, 5}; }));
  for (const Int client : {5, 4, 3, 2}) EXPECT_EQ(cache.get(client).items()[0], client);
  cache.assign({9, 3});
  EXPECT_TRUE(eventually([&] { return cache.held() == Clients{2, 3, 9}; }));
  EXPECT_EQ(shards.loads, 5);
  EXPECT_EQ(shards.peak, 30);
}

TEST(Cache, StaysWithinItsBudgetInAnyOrderOfUse) {
  const auto size_of = [](Int client) { return static_cast<std::uint64_t>(1 + client * client % 100); };
  CountedShards shards;
  ShardCache cache([&](Int client) { return shards.load(client, size_of(client)); }, 100);
  training::Random random(3, 3);
  for (int round = 0; round != 50; ++round) {
    const Clients clients = training::sample_clients(60, 10, 0, round);
    std::vector<std::uint64_t> sizes;
    for (const Int client : clients) sizes.push_back(size_of(client));
    cache.assign(clients, sizes);
    for (int use = 0; use != 10; ++use) {
      const Int client = clients[round % 2 == 0 ? use : random.below(10)];
      ASSERT_EQ(cache.get(client, kWaitLimit).items()[0], client);
      ASSERT_LE(cache.bytes(), 100);
    }
  }
  // One that was freed as `get` returned it lives on in this test for a moment.
  EXPECT_LE(shards.peak, 200);
}

TEST(Cache, ThreadsWhoseShardsDoNotFitTogetherAllGetThem) {
  CountedShards shards;
  ShardCache cache([&](Int client) { return shards.load(client, 10); }, 10);
  cache.assign({0, 1, 2, 3});
  in_parallel(4, [&](int client) {
    for (int use = 0; use != 50; ++use) EXPECT_EQ(cache.get(client, kWaitLimit).items()[0], client);
  });
}

TEST(Sampling, IsTheSameInEveryReleaseAndEven) {
  EXPECT_THAT(training::sample_clients(1000, 4, 1, 2), ElementsAre(25, 68, 351, 793));
  std::vector<int> counts(10);
  for (int round = 0; round != 5000; ++round) {
    for (const Int client : training::sample_clients(10, 3, 0, round)) ++counts[client];
  }
  for (const int count : counts) EXPECT_NEAR(count, 1500, 120);
}

}  // namespace
}  // namespace tensorcall::test
