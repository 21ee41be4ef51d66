// Results that come later: continuations, coroutines and responders.

#include <future>
#include <stdexcept>
#include <thread>

#include "tests/agents/support.h"

namespace tensorcall::test {
namespace {

using Futures = OnEachTransport;
RUN_ON_EACH_TRANSPORT(Futures);

// Serves "later" once, and hands its responder to the test.
template <class T>
std::future<Responder<T>> serve_later(Agent& agent) {
  const auto handed = std::make_shared<std::promise<Responder<T>>>();
  agent.serve("later", [handed](Responder<T> responder) { handed->set_value(std::move(responder)); });
  return handed->get_future();
}

Future<int> add_up(Agent& agent, int peer, std::string function, int count) {
  int sum = 0;
  for (int i = 1; i <= count; ++i) sum += co_await agent.call_async<int>(peer, function, i);
  co_return sum;
}

TEST_P(Futures, ChainValuesVoidAndOtherFutures) {
  Cluster group(2, GetParam());
  const auto result = group[0]
                          .call_async<int>(1, "echo", 20)
                          .then([](int number) { return number + 1; })
                          .then([&](int number) { return group[0].call_async<int>(1, "echo", 2 * number); })
                          .then([](int number) { EXPECT_EQ(number, 42); })
                          .then([&] { return group[0].call<std::string>(1, "echo", "done"); })
                          .get();
  EXPECT_EQ(result, "done");
}

TEST_P(Futures, PassAnErrorOnUntilAContinuationTakesTheFuture) {
  Cluster group(2, GetParam());
  const auto skipped = [](int) {
    ADD_FAILURE();
    return 0;
  };
  auto recovered = group[0].call_async<int>(1, "missing").then(skipped).then([](Future<int> done) {
    EXPECT_FAILS(UnknownFunctionError, "missing", done.get());
    return 5;
  });
  EXPECT_EQ(recovered.get(), 5);
  auto thrown =
      group[0].call_async<int>(1, "echo", 1).then([](int) -> int { throw std::logic_error("mine"); });
  EXPECT_FAILS(std::logic_error, "mine", thrown.then(skipped).get());
  auto inner =
      group[0].call_async<int>(1, "echo", 1).then([&](int) { return group[0].call_async(1, "gone"); });
  EXPECT_FAILS(UnknownFunctionError, "gone", inner.get());
}

TEST_P(Futures, ContinueOnTheAgentsThreadsEvenWhenReady) {
  Cluster group(2, GetParam());
  auto future = group[0].call_async<void>(1, "echo", 1);
  ASSERT_TRUE(future.wait());
  EXPECT_NE(future.then([] { return std::this_thread::get_id(); }).get(), std::this_thread::get_id());
  EXPECT_FALSE(future.valid());
  EXPECT_FAILS(UsageError, "empty", future.get());
}

TEST(Chains, HoldOnToNothingOfTheirPast) {
  Cluster group(1, "tcp");
  auto future = group[0].call_async<int>(0, "echo", 0);
  for (int i = 0; i < 100000; ++i) future = future.then([](int count) { return count + 1; });
  EXPECT_EQ(future.get(), 100000);
}

TEST_P(Futures, CanBeAwaited) {
  Cluster group(2, GetParam());
  EXPECT_EQ(add_up(group[0], 1, "echo", 100).get(), 5050);
  EXPECT_FAILS(UnknownFunctionError, "missing", add_up(group[0], 1, "missing", 1).get());
}

TEST_P(Futures, AnswerForTheHandlerThatReturnsThem) {
  Cluster group(2, GetParam());
  group[1].serve("coroutine", [&](const std::string& function, const Tensor& tensor) -> Future<Tensor> {
    fill(tensor, co_await add_up(group[1], 0, function, 3));
    co_return tensor;
  });
  group[1].serve("forward", [&](Value value) { return group[1].call_async(0, "echo", value); });
  group[1].serve("void", [&]() -> Future<void> { co_await group[1].call_async(0, "echo", 1); });
  EXPECT_TRUE(has_pattern(group[0].call<Tensor>(1, "coroutine", "echo", pattern(50000)), 50000, 6));
  EXPECT_FAILS(RemoteError, "UnknownFunctionError", group[0].call(1, "coroutine", "missing", pattern(1)));
  EXPECT_EQ(group[0].call<int>(1, "forward", 4), 4);
  EXPECT_TRUE(group[0].call(1, "void").is_none());
}

TEST_P(Futures, WaitForAResponderWhoseViewIsFreeOnReturn) {
  Cluster group(2, GetParam());
  auto handed = serve_later<Tensor>(group[1]);
  auto future = group[0].call_async<Tensor>(1, "later");
  Responder<Tensor> responder = handed.get();
  EXPECT_FALSE(future.wait(1ms));
  {
    const Mapping memory(kLarge);
    fill(memory.view(), 3);
    responder.reply(memory.view());
  }
  EXPECT_TRUE(has_pattern(future.get(), kLarge, 3));
  EXPECT_FAILS(UsageError, "answered already", responder.reply(Tensor()));
}

TEST_P(Futures, FailIfTheResponderFailsOrIsDropped) {
  Cluster group(2, GetParam());
  group[1].serve("respond", [](Responder<void> responder, const std::string& how) {
    if (how == "reply") responder.reply();
    if (how == "fail") responder.fail(std::make_exception_ptr(std::domain_error("refused")));
    if (how == "throw") throw std::domain_error("thrown");
  });
  EXPECT_TRUE(group[0].call(1, "respond", "reply").is_none());
  EXPECT_FAILS(RemoteError, "std::domain_error: refused", group[0].call(1, "respond", "fail"));
  EXPECT_FAILS(RemoteError, "std::domain_error: thrown", group[0].call(1, "respond", "throw"));
  EXPECT_FAILS(RemoteError, "dropped its Responder", group[0].call(1, "respond", "drop"));
}

TEST_P(Futures, DoNotCancelTheirCallWhenDropped) {
  std::atomic<int> runs{0};
  Cluster group(2, GetParam());
  group[1].serve("count", [&] { ++runs; });
  group[0].call_async(1, "count");
  group[0].call_async<void>(1, "count").then([&] { ++runs; });
  EXPECT_TRUE(eventually([&] { return runs == 3; }));
}

TEST_P(Futures, AndRespondersOutliveTheirAgents) {
  Future<Tensor> finished;
  Future<int> unfinished;
  Responder<int> responder;
  {
    Cluster group(2, GetParam());
    auto handed = serve_later<int>(group[1]);
    unfinished = group[0].call_async<int>(1, "later");
    responder = handed.get();
    finished = group[0].call_async<Tensor>(1, "echo", pattern(100000));
    finished.wait();
    group.destroy(0);
  }
  responder.reply(1);
  EXPECT_TRUE(has_pattern(finished.then([](Tensor tensor) { return tensor; }).get(), 100000));
  EXPECT_FAILS(PeerLostError, "this agent has left", unfinished.get());
}

}  // namespace
}  // namespace tensorcall::test
