// Values that stay on their owner, through the public interface.

#include "tests/agents/support.h"

namespace tensorcall::test {
namespace {

using Referring = OnEachTransport;
RUN_ON_EACH_TRANSPORT(Referring);

// Counts its instances.
class Counters {
 public:
  explicit Counters(std::atomic<int>& alive) : alive_(alive) { ++alive_; }
  Counters(const Counters&) = delete;
  Counters& operator=(const Counters&) = delete;
  ~Counters() { --alive_; }

  std::atomic<Int> sum{0};

 private:
  std::atomic<int>& alive_;
};

void serve_tallies(Agent& agent, std::atomic<int>& alive) {
  agent.serve("make", [&] { return Object<Counters>::make(alive); });
  agent.serve("add", [](const Object<Counters>& tally, Int amount) { return tally->sum += amount; });
}

TEST_P(Referring, AResultStaysOnTheCalleeUntilItIsFetched) {
  Cluster cluster(2, GetParam());
  cluster[1].serve("make", [] { return pattern(kLarge); });
  const Reference reference = cluster[0].remote(1, "make");
  EXPECT_EQ(reference.owner(), 1);
  EXPECT_EQ(cluster[0].call(cluster[0].remote(1, "echo", 5), "echo"), Value(5));
  EXPECT_LT(cluster[0].stats(1).received.wire_bytes, 4096U);
  EXPECT_TRUE(has_pattern(cluster[0].fetch<Tensor>(reference), kLarge));
  EXPECT_TRUE(has_pattern(cluster[0].fetch_async<Tensor>(reference).get(), kLarge));
}

TEST_P(Referring, MethodsRunOnTheOwnerWhoeverCalls) {
  std::atomic<int> alive{0};
  Cluster cluster(3, GetParam());
  serve_tallies(cluster[1], alive);
  cluster[2].serve("bump",
                   [&](const std::vector<Reference>& all) { return cluster[2].call(all.at(0), "add", 10); });
  Reference tally = cluster[0].remote(1, "make");
  EXPECT_EQ(cluster[0].call<Int>(tally, "add", 1), 1);
  EXPECT_EQ(cluster[0].call<Int>(2, "bump", std::vector{tally}), 11);
  EXPECT_EQ(cluster[0].fetch<Int>(cluster[0].remote(tally, "add", 100)), 111);
  EXPECT_FAILS(SerializationError, "stays on its owner", cluster[0].fetch(tally));
  EXPECT_EQ(alive, 1);
  tally = {};
  EXPECT_TRUE(eventually([&] { return alive == 0; }));
}

TEST_P(Referring, AReferenceTravelsBeforeItsValueExists) {
  Gate gate;
  Cluster cluster(3, GetParam());
  cluster[1].serve("slow", [&] {
    gate.pass();
    return 7;
  });
  Gate fetching;
  fetching.open();
  cluster[2].serve("fetch", [&](const Reference& reference) {
    auto value = cluster[2].fetch_async(reference);
    fetching.pass();
    return value.get();
  });
  auto result = cluster[0].call_async<Int>(2, "fetch", cluster[0].remote(1, "slow"));
  EXPECT_TRUE(fetching.await_arrivals(1));
  EXPECT_FALSE(result.ready());
  gate.open();
  EXPECT_EQ(result.get(), 7);
}

TEST_P(Referring, TheValueLivesWhileAThirdPartyHoldsIt) {
  std::atomic<int> alive{0};
  Cluster cluster(3, GetParam());
  serve_tallies(cluster[1], alive);
  Reference box = cluster[0].remote(2, "echo", cluster[0].remote(1, "make"));
  EXPECT_EQ(cluster[0].call<Int>(cluster[0].fetch<Reference>(box), "add", 1), 1);
  // Claims are applied in order, so this one's end shows that the earlier drops have been.
  EXPECT_EQ(cluster[0].call<Int>(cluster[0].remote(1, "make"), "add", 0), 0);
  EXPECT_TRUE(eventually([&] { return alive == 1; }));
  EXPECT_EQ(cluster[0].call<Int>(cluster[0].fetch<Reference>(box), "add", 1), 2);
  box = {};
  EXPECT_TRUE(eventually([&] { return alive == 0; }));
}

TEST_P(Referring, AnOwnerKeepsItsOwnValuesAndCopiesViews) {
  Cluster cluster(2, GetParam());
  cluster[1].serve("fetch", [&](const Reference& reference) { return cluster[1].fetch(reference); });
  cluster[1].serve("local", [&](const Reference& reference) { return cluster[1].local(reference); });
  Reference reference;
  {
    const Mapping memory(1000);
    fill(memory.view(), 3);
    reference = cluster[0].keep(memory.view());
  }
  EXPECT_TRUE(has_pattern(cluster[0].call<Tensor>(1, "fetch", reference), 1000, 3));
  EXPECT_EQ(cluster[0].local<Tensor>(reference).data<float>(),
            cluster[0].local<Tensor>(reference).data<float>());
  EXPECT_EQ(cluster[0].call<Reference>(1, "echo", reference), reference);
  EXPECT_FAILS(RemoteError, "belongs to rank 0", cluster[0].call(1, "local", reference));
  EXPECT_EQ(cluster[0].local<Int>(cluster[0].remote(0, "echo", 4)), 4);
}

TEST_P(Referring, AFailureComesOutOfEveryUse) {
  Cluster cluster(2, GetParam());
  cluster[1].serve("throw", [] { throw std::runtime_error("no luck"); });
  const Reference failed = cluster[0].remote(1, "throw");
  EXPECT_FAILS(RemoteError, "the call of 'throw' threw std::runtime_error: no luck",
               cluster[0].fetch(failed));
  EXPECT_FAILS(RemoteError, "no luck", cluster[0].fetch(cluster[0].remote(failed, "echo")));
  EXPECT_FAILS(UnknownFunctionError, "'absent'", cluster[0].fetch(cluster[0].remote(1, "absent")));
}

TEST_P(Referring, TheDeadlineOfItsCallFailsAReference) {
  Gate gate;
  Cluster cluster(2, GetParam());
  cluster[1].serve("slow", [&] { gate.pass(); });
  const Reference reference = cluster[0].with_options({.timeout = kBrief}).remote(1, "slow");
  EXPECT_FAILS(TimeoutError, "the reference has no value", cluster[0].fetch(reference));
  gate.open();
}

TEST_P(Referring, OneInAMessageThatIsNeverReadIsFreedToo) {
  std::atomic<int> alive{0};
  Gate gate;
  Cluster cluster(2, GetParam());
  EXPECT_FAILS(UnknownFunctionError, "",
               cluster[0].call(1, "absent", cluster[0].keep(Object<Counters>::make(alive))));
  EXPECT_TRUE(eventually([&] { return alive == 0; }));
  cluster[1].serve("late", [&] {
    Reference reference = cluster[1].keep(Object<Counters>::make(alive));
    gate.pass();
    return reference;
  });
  auto late = cluster[0].call_async(1, "late");
  ASSERT_TRUE(gate.await_arrivals(1));
  late.cancel();
  gate.open();
  EXPECT_TRUE(eventually([&] { return alive == 0; }));
}

TEST_P(Referring, TheValueIsFreedWhenItsLastHolderIsKilled) {
  std::atomic<int> alive{0};
  Job job(2, GetParam());
  job.agent.call(1, "note", job.agent.keep(Object<Counters>::make(alive)));
  EXPECT_EQ(job.agent.call<Int>(job.agent.remote(1, "echo", 1), "echo"), 1);
  EXPECT_EQ(alive, 1);
  job.process(1).kill();
  EXPECT_TRUE(eventually([&] { return alive == 0; }));
}

TEST_P(Referring, ADeadOwnerIsAPeerLostError) {
  Job job(2, GetParam());
  const Reference made = job.agent.remote(1, "echo", 1);
  const Reference unmade = job.agent.remote(1, "ignore");
  EXPECT_EQ(job.agent.fetch<Int>(made), 1);
  auto waiting = job.agent.fetch_async(unmade);
  job.process(1).kill();
  EXPECT_FAILS(PeerLostError, "rank 1", waiting.get());
  EXPECT_FAILS(PeerLostError, "rank 1", job.agent.fetch(made));
}

TEST_P(Referring, ShutdownFreesCyclesAndReferencesOutliveIt) {
  std::atomic<int> alive{0};
  Reference survivor;
  {
    using Cell = Object<std::pair<Object<Counters>, Reference>>;
    Cluster cluster(2, GetParam());
    cluster[1].serve("cell", [&] { return Cell::make(Object<Counters>::make(alive), Reference()); });
    cluster[1].serve("link", [](const Cell& cell, Reference next) { cell->second = std::move(next); });
    survivor = cluster[0].remote(1, "cell");
    cluster[0].call(survivor, "link", survivor);
    cluster.shutdown();
    EXPECT_FAILS(UsageError, "has left", cluster[0].fetch(survivor));
  }
  EXPECT_EQ(alive, 0);
  EXPECT_EQ(survivor.owner(), 1);
}

TEST(Reference, MisuseIsExplained) {
  std::atomic<int> alive{0};
  Cluster cluster(2, "shm");
  serve_tallies(cluster[1], alive);
  const Reference number = cluster[0].remote(1, "echo", 1);
  EXPECT_FAILS(UsageError, "refers to nothing", cluster[0].fetch(Reference()));
  EXPECT_FAILS(UsageError, "the agent that made or received it", cluster[1].fetch(number));
  EXPECT_FAILS(WrongArgumentsError, "another class than its object's, int",
               cluster[0].call(number, "add", 1));
  EXPECT_FAILS(SerializationError, "make it with remote or keep", cluster[0].call(1, "make"));
}

}  // namespace
}  // namespace tensorcall::test
