// The ways in which a call ends early, and what its error and its handler learn of that.

#include <future>
#include <thread>

#include "tests/agents/support.h"

namespace tensorcall::test {
namespace {

using Endings = OnEachTransport;
RUN_ON_EACH_TRANSPORT(Endings);

// Serves "watch", which runs until nobody wants its result.
class Watcher {
 public:
  void serve_on(Agent& agent) {
    agent.serve("watch", [this] {
      const ServedCall call = ServedCall::current();
      ++started_;
      if (eventually([&] { return call.cancelled(); })) ++noticed_;
    });
  }

  bool starts() const {
    return eventually([&] { return started_ == 1; });
  }
  bool notices() const {
    return eventually([&] { return noticed_ == 1; });
  }

 private:
  std::atomic<int> started_{0};
  std::atomic<int> noticed_{0};
};

TEST_P(Endings, SayWhetherTheHandlerMayHaveRun) {
  Cluster group(2, GetParam(), [](Options& options) { options.limits.max_message_bytes = 1 << 16; });
  group[1].serve("throw", [] { throw std::range_error("no"); });
  group[1].serve("large", [] { return pattern(1 << 16); });
  group[1].serve("text", [](const std::string&) {});
  Agent& agent = group[0];
  EXPECT_NOT_RUN(UnknownFunctionError, "'missing'", agent.call(1, "missing"));
  EXPECT_NOT_RUN(WrongArgumentsError, "'text'", agent.call(1, "text", 1));
  EXPECT_NOT_RUN(SerializationError, "was not sent", agent.call(1, "echo", pattern(1 << 16)));
  EXPECT_MAY_HAVE_RUN(RemoteError, "no", agent.call(1, "throw"));
  EXPECT_MAY_HAVE_RUN(SerializationError, "it ran", agent.call(1, "large"));
  EXPECT_MAY_HAVE_RUN(TypeError, "'echo'", agent.call<std::string>(1, "echo", 1));
  EXPECT_MAY_HAVE_RUN(TypeError, "'echo'", agent.call_async<std::string>(1, "echo", 1).get());
}

TEST_P(Endings, ALateReplyIsDroppedAndReachesNoLaterCall) {
  std::promise<Responder<int>> late;
  std::promise<Responder<int>> timely;
  Cluster group(2, GetParam());
  group[1].serve("late", [&](Responder<int> responder) { late.set_value(std::move(responder)); });
  group[1].serve("timely", [&](Responder<int> responder) { timely.set_value(std::move(responder)); });
  auto first = group[0].call_async<int>(1, "late");
  Responder<int> responder = late.get_future().get();
  EXPECT_TRUE(first.cancel());
  auto second = group[0].call_async<int>(1, "timely");
  responder.reply(1);
  timely.get_future().get().reply(2);
  EXPECT_EQ(second.get(), 2);
  EXPECT_MAY_HAVE_RUN(CancelledError, "'late' on rank 1", first.get());
  EXPECT_EQ(group.log(), "");
}

TEST_P(Endings, AHandlerSeesThatItsCallWasCancelled) {
  Watcher watcher;
  Cluster group(2, GetParam());
  watcher.serve_on(group[1]);
  auto chain = group[0].call_async<void>(1, "watch").then([] { ADD_FAILURE(); });
  ASSERT_TRUE(watcher.starts());
  EXPECT_TRUE(chain.cancel());
  EXPECT_FALSE(chain.cancel());
  EXPECT_MAY_HAVE_RUN(CancelledError, "may have run", chain.get());
  EXPECT_TRUE(watcher.notices());
}

TEST_P(Endings, AHandlerSeesThatItsCallerIsGone) {
  Watcher watcher;
  Cluster group(2, GetParam());
  watcher.serve_on(group[0]);
  group[1].call_async(0, "watch");
  ASSERT_TRUE(watcher.starts());
  group.destroy(1);
  EXPECT_TRUE(watcher.notices());
}

TEST_P(Endings, AHandlerSeesItsCallerAndItsDeadline) {
  Cluster group(2, GetParam());
  group[1].serve("caller", [] { return ServedCall::current().caller(); });
  group[1].serve("remaining", [] { return ServedCall::current().remaining().count(); });
  const auto remaining = [&](Duration timeout) {
    return Duration(group[0].with_options({.timeout = timeout}).call<Int>(1, "remaining"));
  };
  for (const int rank : {0, 1}) EXPECT_EQ(group[rank].call<int>(1, "caller"), rank);
  EXPECT_EQ(remaining(kNoTimeout), kNoTimeout);
  EXPECT_EQ(std::chrono::round<std::chrono::hours>(remaining(5h)), 5h);
  EXPECT_FAILS(UsageError, "no call is being served", ServedCall::current());
}

TEST_P(Endings, CancellingWhatHasEndedChangesNothing) {
  Cluster group(2, GetParam());
  auto future = group[0].call_async<int>(1, "echo", 7);
  future.wait();
  EXPECT_FALSE(future.cancel());
  EXPECT_EQ(future.get(), 7);
}

TEST_P(Endings, ACallThatIsCancelledWhileItQueuesNeverRuns) {
  Gate gate;
  Cluster group(2, GetParam(), [](Options& options) { options.credit_bytes = 8 << 10; });
  group[1].serve("block", [&](const Value&) { gate.pass(); }, {.serial = true});
  auto running = group[0].call_async(1, "block", 0);
  ASSERT_TRUE(gate.await_arrivals(1));
  auto at_the_peer = group[0].call_async(1, "block", pattern(1000));
  auto in_the_backlog = group[0].call_async(1, "block", pattern(1000));
  EXPECT_TRUE(in_the_backlog.cancel() && at_the_peer.cancel());
  EXPECT_NOT_RUN(CancelledError, "was not sent", in_the_backlog.get());
  EXPECT_MAY_HAVE_RUN(CancelledError, "may have run", at_the_peer.get());
  // This follows the cancellation.
  group[0].call(1, "echo", 0);
  gate.open();
  group[0].call(1, "block", 0);
  EXPECT_EQ(gate.arrivals(), 2);
}

TEST_P(Endings, CancellingLetsGoOfAView) {
  Job job(2, GetParam());
  job.agent.call(1, "echo", 0);
  job.process(1).stop();
  {
    const Mapping memory(4 * kLarge);
    auto future = job.agent.call_async(1, "echo", memory.view());
    EXPECT_TRUE(future.cancel());
    EXPECT_FAILS(CancelledError, "was cancelled", future.get());
  }
  job.process(1).resume();
  EXPECT_TRUE(has_pattern(job.agent.call<Tensor>(1, "echo", pattern(kLarge)), kLarge));
}

TEST_P(Endings, EachCallEndsOnceThoughRepliesDeadlinesAndCancellationsRace) {
  constexpr int kCalls = 3000;
  std::vector<std::atomic<int>> runs(kCalls);
  std::vector<std::atomic<int>> ends(kCalls);
  std::vector<std::atomic<bool>> never_runs(kCalls);
  Cluster group(2, GetParam());
  group[1].serve("run", [&](int id) { return runs[id]++ == 0 ? id : -1; });
  in_parallel(3, [&](int thread) {
    for (int id = thread; id < kCalls; id += 3) {
      const CallOptions options{.timeout = thread == 0 ? Duration(1us * (1 + id)) : kWaitLimit,
                                .retry = id % 2 == 0 ? std::optional(Retry()) : std::nullopt};
      auto end = group[0].with_options(options).call_async<int>(1, "run", id).then([&, id](Future<int> call) {
        ++ends[id];
        try {
          EXPECT_EQ(call.get(), id);
        } catch (const Error& error) {
          never_runs[id] = !error.may_have_run();
        }
      });
      if (id % 7 == 0) std::this_thread::yield();
      if (thread == 1) end.cancel();
      end.get();
    }
  });
  group.shutdown();
  for (int id = 0; id < kCalls; ++id) {
    ASSERT_EQ(ends[id], 1) << id;
    ASSERT_LE(runs[id], never_runs[id] ? 0 : 1) << id;
  }
}

TEST_P(Endings, ADeadlineCarriesIntoBlockingNestedCallsOnly) {
  Cluster group(3, GetParam(), [](Options& options) { options.call_timeout = 100h; });
  Agent& middle = group[1];
  group[2].serve("hours", [] {
    const Duration left = ServedCall::current().remaining();
    return left == kNoTimeout ? -1 : std::chrono::round<std::chrono::hours>(left).count();
  });
  middle.serve("nest", [&] {
    return std::vector{middle.call<int>(2, "hours"),
                       middle.with_options({.timeout = 2h}).call<int>(2, "hours"),
                       middle.with_options({.timeout = 9h}).call<int>(2, "hours"),
                       middle.with_options({.timeout = kNoTimeout}).call<int>(2, "hours"),
                       middle.call_async<int>(2, "hours").get()};
  });
  EXPECT_THAT(group[0].with_options({.timeout = 5h}).call<std::vector<int>>(1, "nest"),
              testing::ElementsAre(5, 2, 5, -1, 100));
}

TEST_P(Endings, ANestedCallIsNotSentOnceItsCallersDeadlineHasPassed) {
  std::atomic<bool> checked{false};
  std::atomic<bool> is_over{false};
  Cluster group(2, GetParam());
  group[1].serve("nest", [&] {
    const ServedCall call = ServedCall::current();
    EXPECT_TRUE(eventually([&] { return call.remaining() == Duration::zero(); }));
    EXPECT_NOT_RUN(TimeoutError, "is being served has timed out", group[1].call(0, "echo", 1));
    checked = true;
    // The clock that this deadline comes from is coarse, so it may pass before the caller's.
    EXPECT_TRUE(eventually([&] { return is_over.load(); }));
  });
  // On a busy machine a call may expire before its handler starts.
  EXPECT_TRUE(eventually([&] {
    EXPECT_FAILS(TimeoutError, "timed out", group[0].with_options({.timeout = kBrief}).call(1, "nest"));
    return checked.load();
  }));
  is_over = true;
}

TEST_P(Endings, ARetryWaitsOutAFullBacklog) {
  Gate gate;
  Cluster group(2, GetParam(), [](Options& options) { options.credit_bytes = options.backlog_bytes = 1; });
  group[1].serve("block", [&] { gate.pass(); });
  for (int i = 0; i < 2; ++i) {
    group[0].call_async(1, "block");
    ASSERT_TRUE(gate.await_arrivals(1));
  }
  const auto retrying = [&](int attempts) {
    return group[0].with_options({.retry = Retry{.attempts = attempts, .backoff = 1ms, .max_backoff = 10ms}});
  };
  EXPECT_NOT_RUN(OverloadedError, "backlog_bytes", group[0].call_async(1, "echo", 1).get());
  EXPECT_NOT_RUN(OverloadedError, "backlog_bytes", retrying(3).call_async(1, "echo", 1).get());
  auto cancelled = retrying(1 << 30).call_async(1, "echo", 1);
  auto patient = retrying(1 << 30).call_async<int>(1, "echo", 1);
  EXPECT_FALSE(patient.wait(kBrief));
  EXPECT_TRUE(cancelled.cancel());
  EXPECT_NOT_RUN(CancelledError, "was not sent", cancelled.get());
  gate.open();
  EXPECT_EQ(patient.get(), 1);
}

TEST_P(Endings, ACallThatMayHaveRunIsRetriedOnlyIfItIsIdempotent) {
  for (const bool idempotent : {false, true}) {
    Gate gate;
    Cluster group(2, GetParam());
    group[1].serve("block", [&](Tensor tensor) {
      gate.pass();
      return tensor;
    });
    auto future = group[0]
                      .with_options({.retry = Retry{.backoff = 1ms, .idempotent = idempotent}})
                      .call_async<Tensor>(1, "block", pattern(kLarge));
    ASSERT_TRUE(gate.await_arrivals(1));
    reset_connections();
    EXPECT_TRUE(idempotent ? gate.await_arrivals(2) : future.wait());
    gate.open();
    if (idempotent) {
      EXPECT_TRUE(has_pattern(future.get(), kLarge));
    } else {
      EXPECT_MAY_HAVE_RUN(PeerLostError, "may have run", future.get());
    }
    group.shutdown();
    EXPECT_EQ(gate.arrivals(), idempotent ? 2 : 1);
  }
}

TEST_P(Endings, ARefusalOfALaterAttemptDoesNotHideThatAnEarlierOneMayHaveRun) {
  Gate gate;
  const Port port;
  const auto member = [&](int rank) {
    Options options = options_for(rank, -1, port, GetParam());
    options.elastic = true;
    auto agent = std::make_unique<Agent>(options);
    agent->join();
    return agent;
  };
  const auto caller = member(0);
  auto server = member(1);
  server->serve("block", [&] { gate.pass(); });
  auto future = caller->with_options({.retry = Retry{1 << 30, 1ms, 20ms, true}}).call_async(1, "block");
  ASSERT_TRUE(gate.await_arrivals(1));
  EXPECT_THROW(server->shutdown(1ms), TimeoutError);
  const auto successor = member(1);
  EXPECT_MAY_HAVE_RUN(PeerLostError, "may have run", future.get());
  gate.open();
}

TEST_P(Endings, ACallThatTimesOutOnItsWayToAFrozenPeerDoesNotRun) {
  Job job(2, GetParam());
  job.agent.call(1, "echo", 0);
  job.process(1).stop();
  EXPECT_FAILS(TimeoutError, "timed out", job.agent.with_options({.timeout = 300ms}).call(1, "note", 1));
  // This takes the link's lock, under which the peer was told.
  job.agent.stats(1);
  job.process(1).resume();
  EXPECT_THAT(job.agent.call<std::vector<int>>(1, "note", Value()), testing::IsEmpty());
}

TEST_P(Endings, AHandlersOwnErrorIsNotRetried) {
  std::atomic<int> runs{0};
  Cluster group(2, GetParam());
  group[1].serve("throw", [&] { throw PeerLostError("run " + std::to_string(++runs)); });
  const Caller caller = group[0].with_options({.retry = Retry{.backoff = 0ms, .idempotent = true}});
  EXPECT_MAY_HAVE_RUN(RemoteError, "run 1", caller.call(1, "throw"));
  EXPECT_FAILS(UsageError, "at least 1", group[0].with_options({.retry = Retry{.attempts = 0}}));
}

TEST_P(Endings, RetriesEndByTheDeadlineAndWhenTheAgentLeaves) {
  Cluster group(3, GetParam());
  group.destroy(1);
  const Retry endless{.attempts = 1 << 30, .backoff = 1ms, .max_backoff = 1ms};
  try {
    group[2].with_options({.timeout = 100ms, .retry = endless}).call(1, "echo", 1);
    ADD_FAILURE();
  } catch (const Error& error) {
    EXPECT_FALSE(error.may_have_run()) << error.what();
  }
  const Retry slow{.backoff = 1h, .max_backoff = 1h};
  auto future = group[2].with_options({.timeout = kNoTimeout, .retry = slow}).call_async(1, "echo", 1);
  EXPECT_FALSE(future.wait(kBrief));
  group.destroy(2);
  EXPECT_NOT_RUN(PeerLostError, "was not sent", future.get());
}

}  // namespace
}  // namespace tensorcall::test
