#include <cstring>

#include "serde/preamble.h"
#include "tests/agents/support.h"
#include "tests/transport/memory_transport.h"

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

// Each makes a collective of that kind, and requires the values of that step.
using Kind = std::function<void(const Caller&, int rank, int step)>;
const std::vector<Kind> kKinds = {
    [](const Caller& caller, int /*rank*/, int /*step*/) { caller.barrier(); },
    [](const Caller& caller, int rank, int step) { EXPECT_EQ(caller.broadcast(step + rank, 0), step); },
    [](const Caller& caller, int rank, int step) {
      EXPECT_THAT(caller.all_gather(10 * step + rank), ElementsAre(10 * step, 10 * step + 1, 10 * step + 2));
    }};

// Only one rank has a timeout, so the others can end only by learning that it has given up.
TEST(Collective, ARankThatIsLateForSeveralCatchesUp) {
  constexpr int kMissed = 3;
  Cluster group(3, "tcp", [](Options& options) { options.call_timeout = kNoTimeout; });
  for (const Kind& kind : kKinds) {
    for (const auto& [late, hasty] : {std::pair(2, 0), {2, 1}, {1, 2}}) {
      std::atomic<int> given_up = 0;
      in_parallel(3, [&, late = late, hasty = hasty](int rank) {
        ASSERT_TRUE(eventually([&] { return rank != late || given_up == 2; }));
        const Caller first = group[rank].with_options({.timeout = rank == hasty ? kBrief : kNoTimeout});
        // A thread that is slow to start is missing too, so other tests check the names.
        for (int step = 0; step != kMissed; ++step)
          EXPECT_FAILS(TimeoutError, "without rank", kind(first, rank, step));
        ++given_up;
        for (int step = kMissed; step != 10; ++step) kind(group[rank], rank, step);
      });
    }
  }
}

TEST(Collective, ARootThatIsLateCatchesUp) {
  Cluster group(3, "tcp", [](Options& options) { options.call_timeout = kNoTimeout; });
  for (const Kind& kind : kKinds) {
    for (int step = 0; step != 3; ++step) {
      EXPECT_FAILS(TimeoutError, "without rank", kind(group[1].with_options({.timeout = kBrief}), 1, step));
    }
    in_parallel(3, [&](int rank) {
      for (int step = 0; step != 3 && rank != 1; ++step)
        EXPECT_FAILS(TimeoutError, "without rank", kind(group[rank], rank, step));
      kind(group[rank], rank, 3);
    });
  }
}

TEST(Collective, ARankThatTimesOutLearnsFromTheRootWhoIsMissing) {
  Cluster group(3, "tcp", [](Options& options) { options.call_timeout = kNoTimeout; });
  group[1].call(0, "echo", 0);
  in_parallel(2, [&](int rank) {
    // Only a root that is in the barrier probes rank 2.
    ASSERT_TRUE(eventually([&] { return rank == 0 || messages(group[2].stats(0).received) != 0; }));
    const Caller caller = group[rank].with_options({.timeout = rank == 0 ? kNoTimeout : kBrief});
    EXPECT_FAILS(TimeoutError, "without rank 2", caller.barrier());
  });
}

TEST(Collective, OneThatTheRootNeverComesToDoesNotKeepTheGroupFromEnding) {
  Cluster group(2, "tcp");
  EXPECT_FAILS(TimeoutError, "without rank 0", group[1].with_options({.timeout = kBrief}).barrier());
}

TEST(Collective, ALateRankIsToldThatItWasTheMissingOne) {
  Cluster group(2, "tcp", [](Options& options) { options.call_timeout = kNoTimeout; });
  for (const int late : {0, 1}) {
    const std::string named = "without rank " + std::to_string(late);
    const Caller hasty = group[1 - late].with_options({.timeout = kBrief});
    for (const Kind& kind : kKinds) EXPECT_FAILS(TimeoutError, named, kind(hasty, 1 - late, 0));
    for (const Kind& kind : kKinds) EXPECT_FAILS(TimeoutError, named, kind(group[late], late, 0));
  }
}

TEST(Collective, ARankThatIsSeveralBehindGetsTheErrorOfEach) {
  Cluster group(3, "tcp");
  for (const int rank : {0, 1, 2}) {
    const Caller caller = group[rank].with_options({.timeout = rank == 0 ? kBrief : kWaitLimit});
    for (int step = 0; step != 3; ++step) EXPECT_FAILS(TimeoutError, "without ranks 1, 2", caller.barrier());
  }
}

// A rank gets no asks over the connections that it has opened, as if a reset had lost them.
class LosesAsks final : public Transport {
 public:
  std::string name() const override { return inner_.name(); }
  std::unique_ptr<Listener> listen(const Endpoint& where, OnAccept on_accept) override {
    return inner_.listen(where, std::move(on_accept));
  }
  void connect(const Endpoint& where, OnConnect on_connect) override {
    inner_.connect(where, [&](std::unique_ptr<Connection> inner, const Refusal& refusal) {
      on_connect(inner ? std::make_unique<Filter>(std::move(inner)) : nullptr, refusal);
    });
  }

 private:
  struct Filter final : Connection {
    explicit Filter(std::unique_ptr<Connection> inner) : inner(std::move(inner)) {}

    Step receive(Frame& frame, const Intake& intake) override {
      const Step step = inner->receive(frame, intake);
      serde::Preamble head;
      if (step != Step::frame || frame.head.size() < sizeof head) return step;
      std::memcpy(&head, frame.head.begin(), sizeof head);
      if (head.kind != serde::Kind::request ||
          head.function != serde::function_id("tensorcall:internal/collective"))
        return step;
      frame = {};
      return Step::idle;
    }
    bool send(Frame& frame, bool more) override { return inner->send(frame, more); }
    bool flush(std::vector<Frame>& finished) override { return inner->flush(finished); }
    void detach(std::uint64_t ticket) override { inner->detach(ticket); }
    void halt() noexcept override { inner->halt(); }
    Wakeup arm(const Waker& waker) override { return inner->arm(waker); }
    Traffic traffic() const override { return inner->traffic(); }

    const std::unique_ptr<Connection> inner;
  };

  conformance::MemoryTransport inner_;
};

TEST(Collective, ARankThatHasAnsweredButWhoseOwnAskIsLostFailsItOnAll) {
  const auto transport = std::make_shared<LosesAsks>();
  Cluster group(2, "tcp", [&](Options& options) {
    options.custom_transports = {transport};
    options.transports = {transport->name()};
  });
  group[1].call(0, "echo", 0);
  in_parallel(2, [&](int rank) {
    const Caller caller = group[rank].with_options({.timeout = rank == 0 ? 300ms : kWaitLimit});
    EXPECT_FAILS(TimeoutError, "after 0.3 s", caller.all_gather(rank));
  });
  // The lost ask's credit never returns, so the group could not shut down.
  group.destroy(0);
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
    EXPECT_FAILS(UsageError, "in a", group[rank].broadcast(1, rank));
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
