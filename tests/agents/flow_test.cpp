// When a call gets to run: nesting, the cap on handlers, order, deadlines and credit.

#include <numeric>
#include <thread>

#include "tests/agents/support.h"

namespace tensorcall::test {
namespace {

using Flow = OnEachTransport;
RUN_ON_EACH_TRANSPORT(Flow);

// With `narrow`, two requests of this many floats have credit, and two more fit in the backlog.
constexpr Int kUnit = 10000;
void narrow(Options& options) { options.credit_bytes = options.backlog_bytes = 100000; }

void start_calls(std::vector<Future<>>& futures, int count, const Caller& caller, const char* function,
                 Int floats) {
  for (int i = 0; i < count; ++i) futures.push_back(caller.call_async(1, function, pattern(floats)));
}

void finish(std::vector<Future<>>& futures) {
  for (Future<>& future : futures) future.get();
}

// Opens the connection, so that the next request does not wait in the backlog for that.
void connect(Cluster& group) { group[0].call(1, "echo", 0); }

TEST_P(Flow, HandlersNestDeeperThanTheCapAndTheCredit) {
  Cluster group(2, GetParam(), [](Options& options) {
    options.max_running_handlers = 1;
    options.credit_bytes = 1;
  });
  for (const int rank : {0, 1}) {
    group[rank].serve("descend", [&group, rank](int depth) {
      if (depth == 0) return 0;
      const int peer = depth % 5 == 0 ? rank : 1 - rank;
      if (depth % 2 == 0) return 1 + group[rank].call<int>(peer, "descend", depth - 1);
      return group[rank].call_async<int>(peer, "descend", depth - 1).then([](int n) { return n + 1; }).get();
    });
  }
  EXPECT_EQ(group[0].call<int>(1, "descend", 200), 200);
}

TEST_P(Flow, BlockedHandlersLeaveRoomForTheCallThatReleasesThem) {
  Gate gate;
  Cluster group(2, GetParam());
  group[1].serve("block", [&](const Tensor&) { gate.pass(); });
  group[1].serve("release", [&] { gate.open(); });
  std::vector<Future<>> futures;
  start_calls(futures, 64, group[0], "block", 1);
  EXPECT_TRUE(gate.await_arrivals(64));
  group[0].call(1, "release");
  finish(futures);
}

TEST_P(Flow, HandlersPastTheCapQueueWhileRepliesAndDeadlinesGoOn) {
  Gate gate;
  Cluster group(2, GetParam(), [](Options& options) { options.max_running_handlers = 3; });
  group[1].serve("block", [&](const Tensor&) { gate.pass(); });
  std::vector<Future<>> futures;
  start_calls(futures, 10, group[0], "block", 1);
  EXPECT_TRUE(gate.await_arrivals(3));
  EXPECT_EQ(group[1].call<int>(0, "echo", 1), 1);
  EXPECT_FAILS(TimeoutError, "timed out", group[1].with_options({.timeout = kBrief}).call(1, "echo", 1));
  EXPECT_EQ(gate.arrivals(), 3);
  gate.open();
  finish(futures);
}

TEST_P(Flow, ASerialFunctionRunsAloneAndInEachSendersOrder) {
  std::atomic<int> running{0};
  std::array<std::vector<int>, 3> seen;
  Cluster group(3, GetParam());
  const auto append = [&](int sender, int index, const Tensor&) {
    EXPECT_EQ(++running, 1);
    seen.at(sender).push_back(index);
    if (index % 7 == 0) group[1].call(0, "echo", 0);
    --running;
  };
  group[1].serve("append", append, {.serial = true});
  const Tensor large = pattern(kLarge / 2);
  std::vector<int> expected(40);
  std::iota(expected.begin(), expected.end(), 0);
  in_parallel(3, [&](int rank) {
    for (const int index : expected) {
      if (index % 3 == 1) {
        group[rank].send(1, "append", rank, index, Tensor());
      } else {
        group[rank].call_async(1, "append", rank, index, index % 15 == 0 ? large : Tensor());
      }
    }
  });
  group.shutdown();
  for (const std::vector<int>& order : seen) EXPECT_EQ(order, expected);
}

TEST_P(Flow, TheDefaultDeadlineAppliesUnlessACallAsksForNone) {
  EXPECT_EQ(Options().call_timeout, 60s);
  Gate gate;
  Cluster group(2, GetParam(), [](Options& options) { options.call_timeout = kBrief; });
  group[1].serve("block", [&] { gate.pass(); });
  auto patient = group[0].with_options({.timeout = kNoTimeout}).call_async(1, "block");
  auto longer = group[0].with_options({.timeout = 1h}).call_async(1, "block");
  EXPECT_TRUE(gate.await_arrivals(2));
  EXPECT_FAILS(TimeoutError, "'block' on rank 1 (worker1) timed out", group[0].call(1, "block"));
  EXPECT_FAILS(TimeoutError, "timed out", group[0].call_async(1, "block").then([](const Value&) {}).get());
  gate.open();
  patient.get();
  longer.get();
}

TEST_P(Flow, ACallThatExpiresInThePeersQueueDoesNotRun) {
  Gate gate;
  Cluster group(2, GetParam());
  group[1].serve("block", [&] { gate.pass(); }, {.serial = true});
  auto first = group[0].call_async(1, "block");
  EXPECT_TRUE(gate.await_arrivals(1));
  const Caller hasty = group[0].with_options({.timeout = kBrief});
  EXPECT_FAILS(TimeoutError, "may have run", hasty.call(1, "block"));
  // The peer counts from the call's arrival, so as much time must pass again after that.
  EXPECT_TRUE(eventually([&] { return messages(group[1].stats(0).received) == 2; }));
  EXPECT_FALSE(first.wait(kBrief));
  gate.open();
  group.shutdown();
  EXPECT_EQ(gate.arrivals(), 1);
}

TEST_P(Flow, CreditBoundsWhatIsSentAndTheBacklogWhatWaits) {
  Gate gate;
  Cluster group(2, GetParam(), narrow);
  group[1].serve("block", [&](const Tensor&) { gate.pass(); });
  connect(group);
  std::vector<Future<>> futures;
  start_calls(futures, 4, group[0], "block", kUnit);
  EXPECT_FAILS(OverloadedError, "backlog_bytes", group[0].call_async(1, "block", pattern(kUnit)).get());
  EXPECT_FAILS(TimeoutError, "was not sent",
               group[0].with_options({.timeout = kBrief}).call(1, "block", pattern(1)));
  EXPECT_TRUE(gate.await_arrivals(2));
  EXPECT_EQ(messages(group[0].stats(1).sent), 3);
  // The reply to this goes the way that has no credit left.
  EXPECT_EQ(group[1].call<int>(0, "echo", 1), 1);
  gate.open();
  finish(futures);
  EXPECT_EQ(gate.arrivals(), 4);
}

TEST_P(Flow, OversizedRequestsGoOneAtATimeBesideSmallOnes) {
  Gate small;
  Gate large;
  Cluster group(2, GetParam(), [](Options& options) { options.credit_bytes = 100000; });
  group[1].serve("block", [&](const Tensor& tensor) { (tensor.numel() == 1 ? small : large).pass(); });
  std::vector<Future<>> futures;
  for (const Int floats : {Int{1}, 100 * kUnit, Int{1}, 100 * kUnit})
    start_calls(futures, 1, group[0], "block", floats);
  EXPECT_TRUE(small.await_arrivals(2));
  EXPECT_TRUE(large.await_arrivals(1));
  EXPECT_EQ(messages(group[0].stats(1).sent), 3);
  large.open();
  EXPECT_TRUE(large.await_arrivals(2));
  small.open();
  finish(futures);
}

TEST_P(Flow, CreditReturnsWhenAHandlerWaitsInTheLibrary) {
  Gate gate;
  Cluster group(3, GetParam(), [](Options& options) { options.credit_bytes = 100000; });
  group[2].serve("block", [&] { gate.pass(); });
  group[1].serve("relay", [&](const Tensor&) { group[1].call(2, "block"); });
  std::vector<Future<>> futures;
  start_calls(futures, 12, group[0], "relay", kUnit);
  EXPECT_TRUE(gate.await_arrivals(12));
  gate.open();
  finish(futures);
}

TEST_P(Flow, CreditReturnsThoughTheTensorsAreKeptAndTheAnswersPutOff) {
  std::vector<std::pair<Responder<void>, Tensor>> kept;
  Cluster group(2, GetParam(), [](Options& options) { options.credit_bytes = 100000; });
  const auto keep = [&](Responder<void> responder, Tensor tensor) {
    kept.emplace_back(std::move(responder), std::move(tensor));
    if (kept.size() < 12) return;
    for (auto& each : kept) each.first.reply();
  };
  group[1].serve("keep", keep, {.serial = true});
  std::vector<Future<>> futures;
  start_calls(futures, 12, group[0], "keep", kUnit);
  finish(futures);
}

TEST_P(Flow, FloodsInBothDirectionsDoNotBlockEachOther) {
  std::atomic<int> sends{0};
  Cluster group(2, GetParam(), narrow);
  for (const int rank : {0, 1}) {
    group[rank].serve("count", [&](const Tensor&) { ++sends; });
    group[rank].serve("relay",
                      [&group, rank](Tensor tensor) { return group[rank].call(1 - rank, "echo", tensor); });
  }
  in_parallel(6, [&](int thread) {
    const int rank = thread % 2;
    for (int i = 0; i < 50; ++i) {
      const Int floats = i % 10 == 0 ? 30 * kUnit : kUnit;
      group[rank].send(1 - rank, "count", pattern(floats));
      ASSERT_TRUE(has_pattern(group[rank].call<Tensor>(1 - rank, "relay", pattern(floats, i)), floats, i));
    }
  });
  group.shutdown();
  EXPECT_EQ(sends, 300);
}

TEST_P(Flow, ANestedCallPassesASerialQueueThatHoldsAllTheCredit) {
  Gate gate;
  Cluster group(2, GetParam(), narrow);
  group[0].serve("call back", [&] { group[0].call(1, "echo", pattern(kUnit)); });
  group[1].serve("in turn",
                 [&](const Tensor&) {
                   gate.pass();
                   group[1].with_options({.timeout = kWaitLimit}).call(0, "call back");
                 },
                 {.serial = true});
  connect(group);
  std::vector<Future<>> futures;
  start_calls(futures, 4, group[0], "in turn", kUnit);
  gate.open();
  finish(futures);
}

TEST_P(Flow, RepliesThatAreBeingWrittenCountTowardsTheCap) {
  const Tensor weights = pattern(kLarge);
  std::atomic<int> started{0};
  Cluster group(2, GetParam(), [](Options& options) { options.max_running_handlers = 2; });
  std::mutex mutex;
  std::vector<std::weak_ptr<int>> results;
  group[1].serve("get", [&] {
    const auto owner = std::make_shared<int>();
    const std::lock_guard lock(mutex);
    std::erase_if(results, [](const auto& result) { return result.expired(); });
    results.push_back(owner);
    // The thread that finished writing a result may not have dropped it yet.
    EXPECT_LE(results.size(), 6);
    ++started;
    return Tensor(Buffer::adopt(weights.data(), weights.nbytes(), owner), DType::float32, weights.shape());
  });
  std::vector<Future<void>> futures;
  futures.reserve(16);
  for (int i = 0; i < 16; ++i) futures.push_back(group[0].call_async<void>(1, "get"));
  for (Future<void>& future : futures) future.get();
  EXPECT_EQ(started, 16);
}

TEST_P(Flow, ALargeOneWaySendWaitsForCreditInsteadOfCopying) {
  Gate gate;
  std::atomic<bool> returned{false};
  Cluster group(2, GetParam(), narrow);
  group[1].serve("block", [&](const Tensor&) { gate.pass(); });
  const Tensor large = pattern(kLarge);
  group[0].send(1, "block", large);
  EXPECT_TRUE(gate.await_arrivals(1));
  std::jthread sender([&] {
    group[0].send(1, "block", large);
    returned = true;
  });
  // Longer than a write may stall before the rest is copied.
  EXPECT_FAILS(TimeoutError, "timed out",
               group[1].with_options({.timeout = 1200ms}).call(1, "block", pattern(1)));
  EXPECT_FALSE(returned);
  gate.open();
}

TEST_P(Flow, OneWaySendsWaitWhileTheBacklogIsFull) {
  Gate gate;
  std::atomic<int> returned{0};
  Cluster group(2, GetParam(), narrow);
  group[1].serve("block", [&](const Tensor& tensor, int seed) {
    gate.pass();
    EXPECT_TRUE(has_pattern(tensor, kUnit, seed));
  });
  connect(group);
  std::jthread sender([&] {
    const Tensor reused = pattern(kUnit);
    for (; returned < 20; ++returned) {
      fill(reused, returned);
      group[0].send(1, "block", reused, returned.load());
    }
  });
  EXPECT_TRUE(eventually([&] { return returned >= 4; }));
  group[0].with_options({.timeout = kBrief}).send(1, "block", pattern(kUnit), 0);
  EXPECT_THAT(group.log(), testing::HasSubstr("the backlog stayed full"));
  EXPECT_EQ(returned, 4);
  gate.open();
  sender.join();
  group.shutdown();
  EXPECT_EQ(gate.arrivals(), 20);
  EXPECT_EQ(group[0].stats(1).failed_sends, 1);
}

TEST_P(Flow, AViewInTheBacklogIsCopiedWhenItsFutureIsDropped) {
  Gate gate;
  std::atomic<int> intact{0};
  Cluster group(2, GetParam(), [](Options& options) { options.credit_bytes = 1; });
  group[1].serve("check", [&](const Tensor& tensor) {
    gate.pass();
    intact += has_pattern(tensor, kUnit) ? 1 : 0;
  });
  for (int i = 0; i < 4; ++i) {
    const Mapping memory(kUnit);
    fill(memory.view(), 0);
    auto future = group[0].call_async<void>(1, "check", memory.view());
    if (i % 2 == 1) future.then([] {}).then([] {});
  }
  gate.open();
  group.shutdown();
  EXPECT_EQ(intact, 4);
}

}  // namespace
}  // namespace tensorcall::test
