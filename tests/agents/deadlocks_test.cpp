// Nothing that waits for a turn, a reference or a future holds what another call needs in order to end.
#include "tests/agents/support.h"

namespace tensorcall::test {
namespace {

using Waits = OnEachTransport;
RUN_ON_EACH_TRANSPORT(Waits);

// One of these takes all the credit that a request can.
const std::string kBallast(70'000, 'x');

void little_credit(Options& options) {
  options.credit_bytes = 100'000;
  options.call_timeout = kWaitLimit;
}

TEST_P(Waits, AUseOfAReferenceMayOvertakeTheSerialCallThatMakesIt) {
  Gate gate;
  Cluster group(3, GetParam(), little_credit);
  group[0].serve("step", [](int state, const Value&) { return state + 1; }, {.serial = true});
  group[0].serve("busy", [&] {
    gate.pass();
    return 0;
  });
  group[2].serve("use", [&](const Reference& state) { return group[2].call<int>(state, "step", 0); });
  // This holds the function's credit, so the call that makes the reference stays in the backlog.
  auto earlier = group[1].call_async(group[1].remote(0, "busy"), "step", kBallast);
  const Reference state = group[1].remote(0, "step", 0, kBallast);
  auto used = group[1].call_async<int>(2, "use", state);
  ASSERT_TRUE(eventually([&] { return group[0].stats(2).served.in_flight != 0; }));
  gate.open();
  EXPECT_EQ(used.get(), 2);
}

TEST_P(Waits, ACallThatWaitsForAReferenceHoldsUpOnlyItsOwnSendersCalls) {
  Gate gate;
  std::vector<int> order;
  Cluster group(3, GetParam());
  group[0].serve("make", [&] {
    gate.pass();
    return 1;
  });
  group[0].serve("note",
                 [&](int number) {
                   order.push_back(number);
                   return order;
                 },
                 {.serial = true});
  const Reference one = group[1].remote(0, "make");
  auto waiting = group[1].call_async(one, "note");
  auto behind = group[1].call_async<std::vector<int>>(0, "note", 2);
  group[1].call(0, "echo", 0);
  group[2].call(0, "note", 0);
  gate.open();
  waiting.get();
  EXPECT_THAT(behind.get(), testing::ElementsAre(0, 1, 2));
}

TEST_P(Waits, CancellingThatCallLetsItsSendersLaterOnesRun) {
  Gate gate;
  Cluster group(2, GetParam());
  group[0].serve("make", [&] { gate.pass(); });
  group[0].serve("note", [](const Value&) {}, {.serial = true});
  const Reference value = group[1].remote(0, "make");
  auto waiting = group[1].call_async(value, "note");
  auto behind = group[1].call_async(0, "note", 2);
  EXPECT_TRUE(waiting.cancel());
  EXPECT_TRUE(behind.wait(kWaitLimit));
  gate.open();
}

TEST_P(Waits, ACancelledCallThatWaitsForAReferenceFreesItsCredit) {
  Gate gate;
  Cluster group(2, GetParam(), little_credit);
  group[1].serve("make", [&] { gate.pass(); });
  group[1].serve("use", [](const Value&, const std::string&) {});
  const Reference ready = group[0].remote(1, "echo", 0);
  auto waiting = group[0].call_async(group[0].remote(1, "make"), "use", kBallast);
  auto behind = group[0].call_async(ready, "use", kBallast);
  ASSERT_TRUE(eventually([&] { return group[1].stats().functions["use"].served.calls == 1; }));
  group[0].call(1, "echo", 0);
  EXPECT_TRUE(waiting.cancel());
  EXPECT_NO_THROW(behind.get());
  gate.open();
}

TEST_P(Waits, AReferencesValueMayNeedADirectCallOfTheFunctionThatWaitsForIt) {
  Gate gate;
  Cluster group(2, GetParam(), little_credit);
  group[1].serve("use", [](int value, const std::string&) { return value + 1; });
  group[1].serve("make", [&] { return group[1].call<int>(0, "ask"); });
  group[0].serve("ask", [&] {
    gate.pass();
    return group[0].call_async<int>(1, "use", 0, kBallast);
  });
  auto used = group[0].call_async<int>(group[0].remote(1, "make"), "use", kBallast);
  gate.open();
  EXPECT_EQ(used.get(), 2);
}

TEST_P(Waits, AFutureMayCallBackWhileQueuedCallsHoldTheCredit) {
  Cluster group(2, GetParam(), little_credit);
  group[1].serve("version", [](const std::string&) { return 7; });
  group[0].serve("ask", [&] { return group[0].call_async<int>(1, "version", kBallast); });
  group[1].serve("apply", [&](const std::string&) { return group[1].call<int>(0, "ask"); }, {.serial = true});
  std::vector<Future<int>> futures(12);
  for (Future<int>& future : futures) future = group[0].call_async<int>(1, "apply", kBallast);
  for (Future<int>& future : futures) EXPECT_EQ(future.get(), 7);
}

TEST_P(Waits, EachFunctionHasOnlyOneCallBeyondTheCredit) {
  Gate gate;
  Cluster group(2, GetParam(), little_credit);
  for (const char* name : {"first", "second"}) group[1].serve(name, [&](const std::string&) { gate.pass(); });
  for (const char* name : {"first", "second"}) {
    for (int i = 0; i < 3; ++i) group[0].call_async(1, name, kBallast);
  }
  EXPECT_TRUE(gate.await_arrivals(2));
  EXPECT_EQ(group[0].call<int>(1, "echo", 1), 1);
  EXPECT_EQ(group[0].stats(1).backlog_calls, 4);
  gate.open();
}

TEST_P(Waits, WithOneHandlerAtATimeANestedUseOfAReferenceLeavesRoomForItsMaker) {
  Gate gate;
  Cluster group(2, GetParam(), [](Options& options) {
    little_credit(options);
    options.max_running_handlers = 1;
  });
  group[1].serve("busy", [&](const std::string&) { gate.pass(); });
  group[1].serve("make", [](const std::string&) { return 3; });
  group[1].serve("use", [](int value, const std::string&) { return value; });
  group[0].serve("work", [&] {
    group[0].call_async(1, "busy", kBallast);
    return group[0].call<int>(group[0].remote(1, "make", kBallast), "use", kBallast);
  });
  auto result = group[0].call_async<int>(0, "work");
  ASSERT_TRUE(eventually([&] { return group[1].stats().functions["use"].served.calls == 1; }));
  gate.open();
  EXPECT_EQ(result.get(), 3);
}

TEST_P(Waits, ABlockingCallThatMayBeRetriedIsAcceptedByAFullBacklog) {
  Gate gate;
  Cluster group(2, GetParam(), [](Options& options) {
    little_credit(options);
    options.backlog_bytes = 1;
  });
  group[1].serve("busy", [&](const std::string&) { gate.pass(); });
  group[0].call(1, "echo", 0);
  for (int i = 0; i < 2; ++i) group[0].call_async(1, "busy", kBallast);
  EXPECT_EQ(group[0].with_options({.retry = Retry{.attempts = 1}}).call<int>(1, "echo", 1), 1);
  gate.open();
}

TEST_P(Waits, AFrozenCallerDoesNotKeepASerialFunctionsTurn) {
  Gate gate;
  std::atomic<int> runs = 0;
  Job job(2, GetParam(), [](Options& options) {
    options.credit_bytes = 64 << 10;
    options.heartbeat_timeout = kNoTimeout;
  });
  job.agent.serve("weights",
                  [&] {
                    gate.pass();
                    ++runs;
                    return pattern(20'000);
                  },
                  {.serial = true});
  std::vector<Future<>> relayed(6);
  for (Future<>& each : relayed) each = job.agent.call_async(1, "forward", job.agent.name(), "weights");
  ASSERT_TRUE(eventually([&] { return job.agent.stats(1).served.in_flight == relayed.size(); }));
  job.process(1).stop();
  gate.open();
  EXPECT_NO_THROW(job.agent.with_options({.timeout = kWaitLimit}).call(0, "weights"));
  EXPECT_LT(runs, 7);
  job.process(1).resume();
  for (Future<>& each : relayed) each.get();
}

TEST_P(Waits, ASerialHandlerMaySendThoughCallsOfItsFunctionFillTheBacklog) {
  Gate gate;
  std::atomic<int> notes = 0;
  Cluster group(1, GetParam(), [](Options& options) {
    little_credit(options);
    options.backlog_bytes = 1;
  });
  group[0].serve("note", [&] { ++notes; });
  group[0].serve("step",
                 [&](const std::string&) {
                   gate.pass();
                   group[0].send(0, "note");
                 },
                 {.serial = true});
  auto first = group[0].call_async(0, "step", kBallast);
  auto second = group[0].call_async(0, "step", kBallast);
  gate.open();
  first.get();
  second.get();
  EXPECT_TRUE(eventually([&] { return notes == 2; }));
}

TEST_P(Waits, ARemoteThatMayBeRetriedKeepsItsPlaceInAFullBacklog) {
  Gate gate;
  std::vector<int> order;
  Cluster group(2, GetParam(), [](Options& options) {
    little_credit(options);
    options.backlog_bytes = 1;
  });
  group[1].serve("note",
                 [&](int number, const std::string&) {
                   gate.pass();
                   order.push_back(number);
                   return order;
                 },
                 {.serial = true});
  group[0].call(1, "echo", 0);
  for (int i = 0; i < 2; ++i) group[0].call_async(1, "note", i, kBallast);
  const Reference last = group[0].with_options({.retry = Retry{.backoff = 1ms}}).remote(1, "note", 2, "");
  EXPECT_EQ(group[0].stats(1).backlog_calls, 2);
  gate.open();
  EXPECT_THAT(group[0].fetch<std::vector<int>>(last), testing::ElementsAre(0, 1, 2));
}

// Its first attempt is still in the backlog when the connection is lost. `gate` holds it there.
Reference lose_first_attempt(Cluster& group, Gate& gate, Duration backoff) {
  group[1].serve("step",
                 [&](int state, const std::string&) {
                   gate.pass();
                   return state + 1;
                 },
                 {.serial = true});
  auto earlier = group[0].call_async(1, "step", 0, kBallast);
  EXPECT_TRUE(gate.await_arrivals(1));
  const Retry retry{.backoff = backoff, .max_backoff = backoff};
  Reference state =
      group[0].with_options({.timeout = kNoTimeout, .retry = retry}).remote(1, "step", 0, kBallast);
  reset_connections();
  EXPECT_THROW(earlier.get(), PeerLostError);
  gate.open();
  return state;
}

TEST_P(Waits, ARetriedSerialCallMayComeAfterUsesOfItsResult) {
  Gate gate;
  Cluster group(2, GetParam(), little_credit);
  group[1].serve("double", [](int state) { return 2 * state; });
  const Reference state = lose_first_attempt(group, gate, 200ms);
  EXPECT_EQ(group[0].call<int>(group[0].remote(state, "double"), "step", kBallast), 3);
}

TEST_P(Waits, AnOwnerThatLeavesDoesNotWaitForACallThatCanNoLongerReachIt) {
  Gate gate;
  Future<> use;
  Cluster group(2, GetParam(), [](Options& options) {
    little_credit(options);
    options.elastic = true;
    options.world_size = -1;
  });
  group[1].serve("use", [&](const Reference& state) { use = group[1].fetch_async(state); });
  ASSERT_TRUE(eventually([&] { return group[0].world_size() == 2; }));
  group[0].call(1, "use", lose_first_attempt(group, gate, 1h));
  EXPECT_NO_THROW(group[1].shutdown(kWaitLimit / 2));
  EXPECT_FAILS(PeerLostError, "its owner is leaving", use.get());
  group.destroy(0);
}

TEST_P(Waits, ACancelledCallThatWaitsForATurnHoldsUpNoCallOnItsValue) {
  Gate gate;
  std::vector<int> order;
  Cluster group(2, GetParam());
  group[1].serve("slow", [&](const Value&) { gate.pass(); }, {.serial = true});
  group[1].serve("note", [&](const Value&, int number) { order.push_back(number); }, {.serial = true});
  const Reference value = group[0].remote(1, "echo", 0);
  group[0].fetch(value);
  auto holder = group[0].call_async(1, "slow", 0);
  ASSERT_TRUE(gate.await_arrivals(1));
  // The first waits for the turn, and the second in line behind it.
  for (const bool is_first : {true, false}) {
    if (!is_first) group[0].call_async(1, "slow", 0);
    auto cancelled = group[0].call_async(value, "slow");
    auto behind = group[0].call_async(value, "note", is_first ? 0 : 1);
    group[0].call(1, "echo", 0);
    EXPECT_FALSE(behind.ready());
    EXPECT_TRUE(cancelled.cancel());
    EXPECT_NO_THROW(behind.get());
  }
  auto last = group[0].call_async(1, "slow", 0);
  gate.open();
  last.get();
  EXPECT_EQ(gate.arrivals(), 3);
  EXPECT_THAT(order, testing::ElementsAre(0, 1));
}

TEST_P(Waits, ANestedCallPassesCallsOfItsFunctionThatWaitForItsCallersTurn) {
  Gate gate;
  Cluster group(1, GetParam(), little_credit);
  group[0].serve("use", [](int value, const std::string&) { return value; });
  group[0].serve("step",
                 [&](bool nests) {
                   gate.pass();
                   return nests ? group[0].call<int>(0, "use", 1, "") : 2;
                 },
                 {.serial = true});
  auto first = group[0].call_async<int>(0, "step", true);
  ASSERT_TRUE(gate.await_arrivals(1));
  const Reference second = group[0].remote(0, "step", false);
  std::vector<Future<int>> uses(3);
  for (Future<int>& use : uses) use = group[0].call_async<int>(second, "use", kBallast);
  gate.open();
  ASSERT_TRUE(first.wait(kWaitLimit));
  EXPECT_EQ(first.get(), 1);
  for (Future<int>& use : uses) EXPECT_EQ(use.get(), 2);
}

TEST_P(Waits, ANestedCallDoesNotShutOutTheCallThatMakesItsSubject) {
  Gate gate;
  Cluster group(2, GetParam(), little_credit);
  group[1].serve("hold", [&](const std::string&) { gate.pass(); });
  group[1].serve("step", [](int state, const std::string&) { return state + 1; });
  group[0].serve("nest", [&] {
    group[0].call_async(1, "hold", kBallast);
    const Reference state = group[0].remote(1, "step", 0, kBallast + kBallast);
    return group[0].call<int>(state, "step", "");
  });
  group[0].call(1, "echo", 0);
  auto result = group[0].call_async<int>(0, "nest");
  ASSERT_TRUE(result.wait(kWaitLimit));
  EXPECT_EQ(result.get(), 2);
  gate.open();
}

TEST_P(Waits, AllWorksWithoutSpinning) {
  Cluster group(2, GetParam(), [](Options& options) { options.spin = {}; });
  group[1].serve("call_back", [&](const Value& value) { return group[1].call(0, "echo", value); });
  in_parallel(4, [&](int thread) {
    for (int i = 0; i < 200; ++i) ASSERT_EQ(group[0].call<int>(1, "call_back", i), i);
    EXPECT_TRUE(has_pattern(group[0].call<Tensor>(1, "echo", pattern(kLarge, thread)), kLarge, thread));
  });
}

}  // namespace
}  // namespace tensorcall::test
