#include "tests/agents/support.h"

namespace tensorcall::test {
namespace {

using testing::ElementsAre;
using Collectives = OnEachTransport;
RUN_ON_EACH_TRANSPORT(Collectives);

TEST_P(Collectives, NoRankLeavesABarrierBeforeAllHaveCome) {
  std::atomic<int> arrivals = 0;
  Cluster group(4, GetParam());
  in_parallel(4, [&](int rank) {
    for (int round = 1; round <= 50; ++round) {
      ++arrivals;
      group[rank].barrier();
      EXPECT_GE(arrivals, 4 * round);
    }
  });
}

TEST_P(Collectives, BroadcastAndGatherCarryLargeAndUnevenValues) {
  Cluster group(3, GetParam());
  in_parallel(3, [&](int rank) {
    EXPECT_TRUE(
        has_pattern(group[rank].broadcast(rank == 2 ? pattern(kLarge, 7) : Tensor(), "worker2"), kLarge, 7));
    const std::vector<Tensor> all = group[rank].all_gather(pattern(rank * kLarge / 8, rank));
    ASSERT_EQ(all.size(), 3);
    for (int each = 0; each != 3; ++each) EXPECT_TRUE(has_pattern(all[each], each * kLarge / 8, each));
  });
}

TEST(Collective, SetsOfRanksThatOverlapCountApartAndMayBeUsedByHandlers) {
  Cluster group(3, "shm", [](Options& options) { options.max_running_handlers = 1; });
  group[1].serve("gather", [&](const std::vector<int>& ranks) { return group[1].all_gather(10, ranks); });
  auto with_first = group[0].call_async<std::vector<int>>(1, "gather", std::vector{0, 1});
  auto with_last = group[0].call_async<std::vector<int>>(1, "gather", std::vector{2, 1});
  EXPECT_THAT(group[2].all_gather(20, {1, 2}), ElementsAre(10, 20));
  EXPECT_THAT(group[0].all_gather(0, {1, 0}), ElementsAre(0, 10));
  EXPECT_THAT(with_first.get(), ElementsAre(0, 10));
  EXPECT_THAT(with_last.get(), ElementsAre(10, 20));
}

TEST(Collective, ATimeoutNamesWhoIsMissingAndTheNextOneWorks) {
  Cluster group(3, "tcp");
  EXPECT_FAILS(TimeoutError, "without ranks 1, 2", group[0].with_options({.timeout = kBrief}).barrier());
  for (const int late : {1, 2}) EXPECT_FAILS(TimeoutError, "without ranks 1, 2", group[late].barrier());
  in_parallel(3, [&](int rank) { EXPECT_EQ(group[rank].broadcast(rank + 5, 0), 5); });
}

TEST(Collective, OneThatTheRootNeverComesToDoesNotKeepTheGroupFromEnding) {
  Cluster group(2, "tcp");
  EXPECT_FAILS(TimeoutError, "not every rank has come", group[1].with_options({.timeout = kBrief}).barrier());
}

TEST(Collective, ALostRankFailsItOnAllAndTheRestCanGoOn) {
  for (const int lost : {0, 2}) {
    Cluster group(3, "tcp", [](Options& options) { options.call_timeout = kNoTimeout; });
    in_parallel(3, [&](int rank) {
      if (rank == lost) return group.destroy(rank);
      EXPECT_FAILS(PeerLostError, "barrier", group[rank].barrier());
      EXPECT_FAILS(PeerLostError, "gather", group[rank].all_gather(rank));
      EXPECT_EQ(group[rank].all_gather(rank, {1, 2 - lost}).size(), 2);
    });
  }
}

TEST(Collective, RanksThatMakeDifferentOnesAreToldSo) {
  Cluster group(2, "tcp");
  in_parallel(2, [&](int rank) {
    EXPECT_FAILS(UsageError, "in a barrier", rank == 0 ? group[0].barrier() : void(group[1].broadcast(1, 0)));
    EXPECT_FAILS(UsageError, "in a", group[rank].broadcast(1, 1 - rank));
    group[rank].barrier();
  });
}

TEST(Collective, BadRanksAreRefused) {
  Cluster group(2, "tcp");
  EXPECT_FAILS(UsageError, "lack rank 0", group[0].barrier({1}));
  EXPECT_FAILS(UsageError, "lack rank 1", group[0].broadcast(1, 1, {0}));
  EXPECT_FAILS(UsageError, "twice", group[0].barrier({0, 0}));
  EXPECT_FAILS(UsageError, "no rank 2", group[0].barrier({0, 2}));
  EXPECT_THAT(group[1].all_gather(4, {1}), ElementsAre(4));
}

}  // namespace
}  // namespace tensorcall::test
