// What collectives remember, which only private names show.

#include "agents/collectives/collectives.h"
#include "agents/group.h"
#include "tests/agents/support.h"

namespace tensorcall::test {
namespace {

using testing::ElementsAre;

constexpr std::size_t kKept = agents::SeriesTable::kKept;

std::size_t series_count(const Agent& agent) { return detail::Group::of(agent).collectives().series_count(); }

// Rank 0 and each choice of the others, so that rank 0 coordinates all retirements.
void gather_in_every_set(Cluster& group, int size, int round) {
  in_parallel(size, [&](int rank) {
    for (unsigned set = 3; set < 1U << size; set += 2) {
      if ((set >> rank & 1U) == 0) continue;
      std::vector<int> ranks;
      for (int each = 0; each != size; ++each) {
        if ((set >> each & 1U) != 0) ranks.push_back(each);
      }
      const std::pair value(round, set);
      ASSERT_EQ(group[rank].all_gather(value, ranks), std::vector(ranks.size(), value));
    }
  });
}

TEST(CollectiveMemory, OldSetsOfRanksAreForgottenByAllAndCanBeUsedAgain) {
  constexpr int kSize = 9;
  static_assert(1U << (kSize - 1) > kKept + 1);
  Cluster group(kSize, "tcp");
  // This set is the oldest, and forgetting it would pair rank 1's next collective with the wrong one.
  EXPECT_FAILS(TimeoutError, "without rank 2",
               group[1].with_options({.timeout = kBrief}).all_gather(0, {1, 2}));
  for (int round = 0; round != 2; ++round) {
    gather_in_every_set(group, kSize, round);
    EXPECT_TRUE(eventually([&] { return series_count(group[0]) == kKept; }));
    // Rank 1 is in every other set.
    EXPECT_TRUE(eventually([&] { return series_count(group[1]) <= kKept / 2 + 1; }));
  }
  EXPECT_FAILS(TimeoutError, "without rank 2", group[2].all_gather(0, {1, 2}));
  in_parallel(2, [&](int i) { EXPECT_THAT(group[i + 1].all_gather(i + 5, {1, 2}), ElementsAre(5, 6)); });
}

TEST(CollectiveMemory, AsksForWhatARankNeverEntersAreDroppedAndItStillCatchesUp) {
  Cluster group(2, "tcp");
  for (int i = 0; i != 3; ++i)
    EXPECT_FAILS(TimeoutError, "without rank 0", group[1].with_options({.timeout = kBrief}).barrier());
  EXPECT_TRUE(eventually([&] { return series_count(group[0]) == 0; }));
  for (int i = 0; i != 3; ++i)
    EXPECT_FAILS(TimeoutError, "without rank 0", group[0].with_options({.timeout = kNoTimeout}).barrier());
  in_parallel(2, [&](int rank) { EXPECT_THAT(group[rank].all_gather(rank), ElementsAre(0, 1)); });
}

// One rank's table, in a group of two.
class SeriesTables : public testing::Test {
 protected:
  void restart_peer() {
    roster_.set({{1, "peer", ++incarnation_}}, [] {});
  }
  void SetUp() override {
    roster_.set({{0, "own", 1}}, [] {});
    restart_peer();
  }

  agents::SeriesTable::Ticket enter() { return table_.enter(barrier_, {{0, 1}, {1, incarnation_}}); }
  std::uint64_t make_barrier() {
    const auto ticket = enter();
    table_.close(ticket, std::nullopt);
    table_.leave(ticket);
    return ticket.series;
  }

  const std::shared_ptr<rpc::Engine> engine_ =
      std::make_shared<rpc::Engine>(Options(), [](Frame&, core::Staging) {});
  agents::Roster roster_{engine_->scheduler(), engine_->logger()};
  agents::SeriesTable table_{roster_};
  const agents::Collective barrier_{"barrier", {0, 1}, 0, 0, kWaitLimit};
  std::uint64_t incarnation_ = 1;
};

TEST_F(SeriesTables, ForgetTheSetsOfMembersThatHaveBeenRestarted) {
  for (std::size_t i = 0; i != 3 * kKept; ++i) {
    make_barrier();
    restart_peer();
  }
  EXPECT_THAT(table_.trim(), testing::IsEmpty());
  EXPECT_EQ(table_.size(), kKept);
}

TEST_F(SeriesTables, FreezeOnlyWhatIsIdleAndHasTheSameCount) {
  const std::uint64_t series = make_barrier();
  EXPECT_FALSE(table_.prepare(series, 2, 1));
  table_.decide(series, 1, false);
  EXPECT_FALSE(table_.prepare(series, 1, 1)) << "the decision has overtaken it";
  enter();
  EXPECT_FALSE(table_.prepare(series, 2, 2));
}

TEST_F(SeriesTables, NumberWhatIsEnteredWhileFrozenByTheDecision) {
  const std::uint64_t series = make_barrier();
  for (const auto& [token, forget, number] : {std::tuple(1, false, 1), std::tuple(2, true, 0)}) {
    ASSERT_TRUE(table_.prepare(series, token, token));
    const auto ticket = enter();
    const auto thawed = detail::make_ref<detail::PendingResult<void>>();
    EXPECT_EQ(table_.sequence_number(ticket, thawed), std::nullopt);
    table_.decide(series, token, forget);
    table_.decide(series, token, forget);
    EXPECT_TRUE(thawed->ready());
    EXPECT_EQ(table_.sequence_number(ticket, {}), number);
    table_.close(ticket, std::nullopt);
    table_.leave(ticket);
  }
}

}  // namespace
}  // namespace tensorcall::test
