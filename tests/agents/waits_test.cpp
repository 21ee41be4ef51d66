// What a timeout and an observer learn about calls that wait. tests/python/test_hangs.py has the commands.

#include <set>

#include <tensorcall/detail/inspection.h>

#include "tests/agents/support.h"

namespace tensorcall::test {
namespace {

// On a busy machine the peers may answer late, or before the chain has formed. Then it calls again.
void expect_timeout_that_says(Agent& agent, int rank, const std::string& function, const std::string& words) {
  const auto says_it = testing::ContainsRegex(words);
  // The gates of the first attempts must not give up meanwhile.
  const auto deadline = std::chrono::steady_clock::now() + kWaitLimit * 2 / 3;
  std::string message;
  for (Duration timeout = 100ms;
       !testing::Value(message, says_it) && std::chrono::steady_clock::now() < deadline;
       timeout = std::min<Duration>(2 * timeout, 2s)) {
    try {
      agent.with_options({.timeout = timeout}).call(rank, function);
    } catch (const TimeoutError& error) {
      message = error.what();
    }
  }
  EXPECT_THAT(message, says_it);
}

using Timeouts = OnEachTransport;
RUN_ON_EACH_TRANSPORT(Timeouts);

TEST_P(Timeouts, SayWhereTheChainOfNestedCallsStopped) {
  Gate gate;
  Cluster group(3, GetParam());
  group[1].serve("outer", [&] { return group[1].call_async(2, "middle"); });
  group[2].serve("middle", [&] { group[2].call_async(2, "inner").get(); });
  group[2].serve("inner", [&] { gate.pass(); });
  expect_timeout_that_says(
      group[0], 1, "outer",
      "may have run. Shortly before, it was waiting for the call of 'middle' on rank 2 .*, "
      "which was waiting for the call of 'inner' on rank 2 .*, which had been running for");
  gate.open();
}

TEST_P(Timeouts, NameTheHolderOfATurnEvenIfNobodyWaitsForThat) {
  Gate gate;
  Cluster group(2, GetParam());
  group[1].serve("update", [&] { gate.pass(); }, {.turn = "model"});
  group[1].serve("read", [] {}, {.turn = "model"});
  group[0].send(1, "update");
  EXPECT_TRUE(gate.await_arrivals(1));
  group[0].send(1, "read");
  expect_timeout_that_says(group[0], 1, "read",
                           "it was queued behind 'update', which held the turn and had been running for");
  gate.open();
}

// The sanitizers check this most.
TEST(Observer, ListsCallsWhileTheyComeAndGo) {
  Gate gate;
  // At the default ports, it could find the group of a test that runs beside this one.
  const Port port;
  Cluster group(2, "tcp", [&](Options& options) { options.observer_port = port.number(); });
  group[1].serve("hold", [&] { gate.pass(); });
  group[1].serve("serial", [&](const Value& value) { return group[1].call(0, "echo", value); },
                 {.serial = true});
  group[1].serve("later", [&] { return group[1].call_async(0, "echo", 1); });
  group[1].serve("batched", [](Tensor rows) { return rows; }, {.batch = Batch{.max_size = 2}});
  group[0].send(1, "hold");
  EXPECT_TRUE(gate.await_arrivals(1));
  std::atomic<int> rounds = 0;
  std::atomic<bool> is_done = false;
  detail::Observer observer(group[0].options());
  in_parallel(3, [&](int thread) {
    while (thread != 0 && !is_done) {
      group[0].send(1, "serial", 1);
      group[0].send(1, "later");
      const Reference made = group[0].remote(1, "serial", 2);
      Future<> use = group[0].with_options({.retry = Retry()}).call_async(made, "serial");
      group[0].call(1, "batched", pattern(4));
      EXPECT_EQ(use.get().as<int>(), 2);
      ++rounds;
    }
    const std::shared_ptr<void> end(nullptr, [&](void*) { is_done = true; });
    for (int looks = 0; thread == 0 && (looks < 50 || rounds < 50) && !testing::Test::HasFailure(); ++looks) {
      const Value members = observer.look(kWaitLimit);
      std::set<std::string> listed;
      for (const Value& call : members.items()[1].find("waits")->find("served")->items())
        listed.insert(call.find("function")->as<std::string>() + " is " +
                      call.find("state")->as<std::string>());
      EXPECT_THAT(listed, testing::Contains("hold is running"));
    }
  });
  gate.open();
}

}  // namespace
}  // namespace tensorcall::test
