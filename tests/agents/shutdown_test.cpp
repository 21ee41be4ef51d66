// Leaving a group: gracefully, too late, or by the destructor.

#include <pthread.h>

#include <future>
#include <thread>

#include "tests/agents/support.h"

namespace tensorcall::test {
namespace {

using Shutdown = OnEachTransport;
RUN_ON_EACH_TRANSPORT(Shutdown);

std::future<void> begin_shutdown(Agent& agent) {
  return std::async(std::launch::async, [&agent] { agent.shutdown(kWaitLimit); });
}

bool is_waiting(const std::future<void>& future) {
  return future.wait_for(kBrief) != std::future_status::ready;
}

// A tensor whose deleter calls `action`.
Tensor on_release(std::function<void()> action) {
  static const std::array<float, 10000> kZeros{};
  const std::shared_ptr<const void> owner(kZeros.data(), [action](const void*) { action(); });
  const Buffer memory = Buffer::adopt(kZeros.data(), sizeof kZeros, owner);
  // So that a call keeps this, and no copy.
  memory.storage()->mark_stable();
  return {memory, DType::float32, {kZeros.size()}};
}

TEST_P(Shutdown, ServesUntilEveryRankIsThere) {
  Cluster group(3, GetParam());
  auto first = begin_shutdown(group[0]);
  auto second = begin_shutdown(group[1]);
  EXPECT_TRUE(is_waiting(first) && is_waiting(second));
  for (const int rank : {0, 1}) EXPECT_EQ(group[2].call<int>(rank, "echo", 1), 1);
  group[2].shutdown();
  first.get();
  second.get();
  EXPECT_EQ(group.log(), "");
  EXPECT_FAILS(UsageError, "has left", group[2].call(0, "echo", 1));
  EXPECT_FAILS(UsageError, "has left", group[2].serve("more", [] {}));
  EXPECT_FAILS(UsageError, "joins once", group[2].join());
  EXPECT_EQ(messages(group[2].stats("worker0").received), 1);
}

TEST_P(Shutdown, WaitsForChainsThatNobodyAwaits) {
  std::atomic<int> ended{0};
  Cluster group(3, GetParam());
  for (int rank = 0; rank < 3; ++rank) {
    group[rank].serve("hop", [&, rank](int left) {
      Agent& agent = group[rank];
      const int next = (rank + 1 + left / 3 % 3) % 3;
      if (left == 0) {
        ++ended;
      } else if (left % 3 == 0) {
        agent.send(next, "hop", left - 1);
      } else if (left % 3 == 1) {
        agent.call_async(next, "hop", left - 1);
      } else {
        agent.call_async<int>(next, "echo", left).then([&agent, next](int n) {
          agent.send(next, "hop", n - 1);
        });
      }
    });
  }
  for (int rank = 0; rank < 3; ++rank) group[rank].send(rank, "hop", 200 * (rank + 1));
  group.shutdown();
  EXPECT_EQ(ended, 3);
  EXPECT_EQ(group.log(), "");
}

TEST_P(Shutdown, WaitsForAOneWayHandlerAContinuationAndAResponder) {
  Gate handler;
  Gate continuation;
  std::promise<Responder<int>> handed;
  Cluster group(2, GetParam());
  group[1].serve("block", [&] { handler.pass(); });
  group[1].serve("later", [&](Responder<int> responder) { handed.set_value(std::move(responder)); });
  group[1].serve("start", [&] {
    group[1].call_async<void>(0, "echo", 0).then([&] {
      continuation.pass();
      group[1].send(1, "block");
    });
  });
  auto answer = group[0].call_async<int>(1, "later").then([&](int) { group[0].send(1, "start"); });
  auto first = begin_shutdown(group[0]);
  auto second = begin_shutdown(group[1]);
  EXPECT_TRUE(is_waiting(first));
  handed.get_future().get().reply(1);
  for (Gate* gate : {&continuation, &handler}) {
    EXPECT_TRUE(gate->await_arrivals(1));
    EXPECT_TRUE(is_waiting(first));
    gate->open();
  }
  first.get();
  second.get();
  answer.get();
}

TEST_P(Shutdown, TimesOutAndSaysWhoIsMissing) {
  Cluster group(2, GetParam());
  EXPECT_FAILS(TimeoutError, "rank 1 did not call shutdown", group[0].shutdown(kBrief));
  group[1].shutdown(kWaitLimit);
}

TEST_P(Shutdown, TimesOutThoughAHandlerIsStuck) {
  Gate gate;
  Cluster group(1, GetParam());
  group[0].serve("block", [&] { gate.pass(); });
  auto stuck = group[0].call_async(0, "block");
  EXPECT_TRUE(gate.await_arrivals(1));
  EXPECT_FAILS(TimeoutError, "calls in flight", group[0].shutdown(kBrief));
  EXPECT_FAILS(PeerLostError, "has left its group", stuck.get());
  gate.open();
}

TEST_P(Shutdown, GoesOnWithoutRankZero) {
  Cluster group(3, GetParam());
  group.destroy(0);
  EXPECT_EQ(group[1].call<int>(2, "echo", 1), 1);
  auto first = begin_shutdown(group[1]);
  EXPECT_TRUE(is_waiting(first));
  EXPECT_EQ(group[2].call<int>(1, "echo", 1), 1);
  group[2].shutdown(kWaitLimit);
  first.get();
}

TEST_P(Shutdown, GoesOnWithoutARankThatTimedOutOrWasDestroyed) {
  Cluster group(4, GetParam());
  EXPECT_FAILS(TimeoutError, "shutdown timed out", group[1].shutdown(kBrief));
  group.destroy(2);
  EXPECT_EQ(group[3].call<int>(0, "echo", 1), 1);
  group.shutdown();
  EXPECT_THAT(group.log(), testing::HasSubstr("rank 2 left without shutdown"));
}

TEST_P(Shutdown, TheDestructorFailsCallsAndWaitsOnlyForItsOwnHandlers) {
  Gate gate;
  std::atomic<bool> unwound{false};
  Cluster group(2, GetParam());
  group[0].serve("block", [&] { gate.pass(); });
  group[1].serve("relay", [&unwound, &agent = group[1]] {
    EXPECT_FAILS(PeerLostError, "this agent has left", agent.call(0, "block"));
    unwound = true;
  });
  auto future = group[0].call_async(1, "relay");
  EXPECT_TRUE(gate.await_arrivals(1));
  group.destroy(1);
  EXPECT_TRUE(unwound);
  EXPECT_FAILS(PeerLostError, "may have run", future.get());
  gate.open();
}

// The links close one by one. Here a deleter holds up the first, while a call arrives on the second.
TEST_P(Shutdown, TheDestructorDeliversOneWayCallsWithoutWaitingForTheirHandlers) {
  Gate gate;
  Cluster group(2, GetParam());
  group[0].serve("log", [&](const Tensor&) { gate.pass(); });
  for (int i = 0; i != 20; ++i)
    group[1].send(0, "log", Tensor::from(std::vector<std::uint8_t>(1 << i), {1 << i}));
  group.destroy(1);
  EXPECT_TRUE(gate.await_arrivals(20));
  EXPECT_THAT(group.log(), testing::Not(testing::HasSubstr("may not have run")));
  gate.open();
}

TEST_P(Shutdown, ACallThatMeetsTheDestructorIsLostRatherThanAnswered) {
  Gate handler;
  Gate deleter;
  Cluster group(3, GetParam(), [](Options& options) { options.credit_bytes = 1; });
  group[2].serve("block", [&](const Value&) { handler.pass(); });
  group[1].call_async(2, "block", 0);
  group[1].call_async(2, "block", on_release([&] { deleter.pass(); }));
  group[0].call(1, "echo", 0);
  std::jthread destructor([&] { group.destroy(1); });
  EXPECT_TRUE(deleter.await_arrivals(1));
  auto future = group[0].call_async(1, "echo", 0);
  EXPECT_FALSE(future.wait(kBrief));
  deleter.open();
  handler.open();
  EXPECT_FAILS(PeerLostError, "rank 1", future.get());
}

TEST_P(Shutdown, CallsToAKilledPeerAreNotFreedOnTheEventLoop) {
  std::promise<std::string> freed_on;
  Job job(2, GetParam());
  job.process(1).kill();
  auto future = job.agent.call_async(1, "echo", on_release([&] {
                                       std::array<char, 16> name{};
                                       ::pthread_getname_np(::pthread_self(), name.data(), name.size());
                                       freed_on.set_value(name.data());
                                     }));
  EXPECT_FAILS(PeerLostError, "no transport reaches the peer; " + GetParam(), future.get());
  EXPECT_NE(freed_on.get_future().get(), "tc-loop");
}

TEST(Agents, ThatNeverJoinedRefuseCallsAndLeaveAtOnce) {
  const Port port;
  Agent agent(options_for(0, 2, port));
  EXPECT_FAILS(UsageError, "call join first", agent.call(0, "echo"));
  EXPECT_FAILS(UsageError, "call join first", agent.stats(0));
  agent.shutdown();
}

TEST(Agents, MayBeDestroyedByTheirOwnHandler) {
  Gate gate;
  std::atomic<long> holders{0};
  const Port port;
  auto agent = std::make_unique<Agent>(options_for(0, 1, port));
  agent->serve("quit", [&, captured = std::make_shared<int>()] {
    const std::weak_ptr<int> watched = captured;
    std::atomic<long>& result = holders;
    gate.pass();
    agent.reset();
    result = watched.expired() ? -1 : 1;
  });
  agent->join();
  agent->send(0, "quit");
  gate.open();
  EXPECT_TRUE(eventually([&] { return holders != 0; }));
  EXPECT_EQ(holders, 1);
}

TEST(Agents, MayBeDestroyedByTheirOwnContinuation) {
  Gate gate;
  const Port port;
  auto agent = std::make_unique<Agent>(options_for(0, 1, port));
  agent->serve("block", [&] { gate.pass(); });
  agent->join();
  auto done = agent->call_async<void>(0, "block").then([&] { agent.reset(); });
  gate.open();
  done.get();
}

}  // namespace
}  // namespace tensorcall::test
