#include <future>
#include <thread>

#include "tests/agents/support.h"

namespace tensorcall::test {
namespace {

// What has become of the generators of one test.
struct Production {
  std::atomic<int> made = 0;
  std::atomic<int> closed = 0;
};

Generator<Tensor> patterns(Production& production, std::vector<Int> sizes, int count) {
  const std::shared_ptr<void> on_close(nullptr, [&](void*) { ++production.closed; });
  for (int i = 0; i != count; ++i) {
    ++production.made;
    co_yield pattern(sizes[i % sizes.size()], i);
  }
}

void serve_patterns(Agent& agent, Production& production, const ServeOptions& options = {}) {
  agent.serve(
      "patterns",
      [&](std::vector<Int> sizes, int count) { return patterns(production, std::move(sizes), count); },
      options);
}

template <class T>
int drain(Stream<T> stream) {
  int count = 0;
  while (stream.next()) ++count;
  return count;
}

constexpr int kEndless = -1;
const std::vector<Int> kSmall = {2};

using Streams = OnEachTransport;
RUN_ON_EACH_TRANSPORT(Streams);

TEST_P(Streams, ItemsOfAllSizesComeInOrder) {
  Production production;
  Cluster group(2, GetParam());
  serve_patterns(group[1], production);
  for (const auto& [sizes, count] :
       {std::pair(kSmall, 5000), {{2, kLarge, 3, 0, 20'000}, 12}, {{kLarge}, 1}, {kSmall, 0}}) {
    int taken = 0;
    for (const Tensor& item : group[0].stream<Tensor>(1, "patterns", sizes, count)) {
      ASSERT_TRUE(has_pattern(item, sizes[taken % sizes.size()], taken));
      ++taken;
    }
    EXPECT_EQ(taken, count);
  }
}

TEST_P(Streams, AnItemIsWhatItWasWhenItWasYielded) {
  Cluster group(2, GetParam());
  group[1].serve("reuse", [](bool as_view) -> Generator<Tensor> {
    const Tensor scratch = pattern(100);
    for (int i = 0; i < 100; ++i) {
      fill(scratch, i);
      const Tensor item = as_view ? Tensor::view(scratch.data<float>(), {100}) : scratch;
      co_yield item;
    }
  });
  for (const bool as_view : {false, true}) {
    int taken = 0;
    for (const Tensor& item : group[0].stream<Tensor>(1, "reuse", as_view))
      ASSERT_TRUE(has_pattern(item, 100, taken++));
    EXPECT_EQ(taken, 100);
  }
}

TEST_P(Streams, TheConsumerPacesTheGeneratorAndClosingStopsIt) {
  for (const auto& [size, ahead] : {std::pair(Int{2}, 16), {kLarge, 2}}) {
    Production production;
    Cluster group(2, GetParam());
    serve_patterns(group[1], production);
    auto stream = group[0].stream<Tensor>(1, "patterns", std::vector{size}, kEndless);
    ASSERT_TRUE(eventually([&, ahead = ahead] { return production.made == ahead; }));
    std::this_thread::sleep_for(kBrief);
    EXPECT_EQ(production.made, ahead);
    stream.close();
    EXPECT_FALSE(stream.next());
    EXPECT_TRUE(eventually([&] { return production.closed == 1; }));
  }
}

TEST_P(Streams, NoItemWaitsForTheNext) {
  std::array<Gate, 3> gates;
  Cluster group(2, GetParam());
  group[1].serve("bursts", [&]() -> Generator<int> {
    for (int i = 0; i < 9; ++i) {
      co_yield i;
      if (i % 3 == 2) gates.at(i / 3).pass();
    }
  });
  auto stream = group[0].stream<int>(1, "bursts");
  for (int i = 0; i < 9; ++i) {
    EXPECT_EQ(stream.next(), i);
    if (i % 3 == 2) gates.at(i / 3).open();
  }
  EXPECT_FALSE(stream.next());
}

TEST_P(Streams, ErrorsComeInTheirPlace) {
  Cluster group(2, GetParam(), [](Options& options) { options.limits.max_message_bytes = 1 << 20; });
  group[1].serve("two_then", [](int fault) -> Generator<> {
    co_yield 0;
    co_yield 1;
    if (fault == 0) throw std::out_of_range("too far");
    const Value item = fault == 1 ? Value(pattern(1 << 20)) : Value("text");
    co_yield item;
    co_yield 3;
  });
  const auto third = [&](int fault) {
    auto stream = group[0].stream<int>(1, "two_then", fault);
    EXPECT_EQ(stream.next(), 0);
    EXPECT_EQ(stream.next(), 1);
    const std::shared_ptr<void> ends(nullptr, [&](void*) { EXPECT_FALSE(stream.next()); });
    stream.next();
  };
  EXPECT_MAY_HAVE_RUN(RemoteError, "too far", third(0));
  EXPECT_MAY_HAVE_RUN(SerializationError, "max_message_bytes", third(1));
  EXPECT_MAY_HAVE_RUN(TypeError, "an item of another type", third(2));
  EXPECT_NOT_RUN(WrongArgumentsError, "only `stream`", group[0].call(1, "two_then", 0));
  EXPECT_MAY_HAVE_RUN(SerializationError, "no generator", group[0].stream(1, "echo", 0).next());
  EXPECT_NOT_RUN(UnknownFunctionError, "no such function", group[0].stream(1, "absent").next());
}

TEST_P(Streams, AGivenTimeoutIsForTheWholeStream) {
  Production production;
  Cluster group(2, GetParam());
  serve_patterns(group[1], production);
  // This opens the connection, so the request is sent before it can time out.
  group[0].call(1, "echo", 0);
  EXPECT_MAY_HAVE_RUN(
      TimeoutError, "timed out",
      drain(group[0].with_options({.timeout = 3 * kBrief}).stream(1, "patterns", kSmall, kEndless)));
}

// Returns false if a wait that should not have timed out has, as it may on a busy machine.
bool outlives_the_default_timeout(const std::string& transport, Duration timeout) try {
  Production production;
  Gate gate;
  Cluster group(2, transport, [&](Options& options) { options.call_timeout = timeout; });
  serve_patterns(group[1], production);
  group[1].serve("stalls", [&]() -> Generator<int> {
    gate.pass();
    co_yield 0;
  });
  group[0].with_options({.timeout = kWaitLimit}).call(1, "echo", 0);
  auto unread = group[0].stream(1, "patterns", kSmall, 100);
  EXPECT_MAY_HAVE_RUN(TimeoutError, "no item was taken", drain(group[0].stream(1, "stalls")));
  gate.open();
  return drain(std::move(unread)) == 100;
} catch (const TimeoutError&) {
  return false;
}

TEST_P(Streams, TheDefaultTimeoutIsForEachWait) {
  const auto outlives = [](Duration timeout) { return outlives_the_default_timeout(GetParam(), timeout); };
  EXPECT_TRUE(outlives(100ms) || outlives(1s) || outlives(10s));
}

Future<int> sum_of(Stream<int> stream) {
  int sum = 0;
  while (true) {
    Future<std::optional<int>> next = stream.next_async();
    const std::optional<int> item = co_await next;
    if (!item) co_return sum;
    sum += *item;
  }
}

TEST_P(Streams, BothEndsMayAwait) {
  Cluster group(2, GetParam(), [](Options& options) { options.max_running_handlers = 1; });
  group[1].serve("echoes", [&](int count) -> Generator<int> {
    for (int i = 0; i < count; ++i) {
      Future<int> echo = group[1].call_async<int>(0, "echo", i);
      co_yield co_await echo;
    }
  });
  EXPECT_EQ(sum_of(group[0].stream<int>(1, "echoes", 100)).get(), 4950);
}

TEST_P(Streams, APausedGeneratorGivesUpItsTurn) {
  Production production;
  Cluster group(2, GetParam());
  serve_patterns(group[1], production, {.turn = "model"});
  group[1].serve("made", [&] { return production.made.load(); }, {.turn = "model"});
  auto stream = group[0].stream<Tensor>(1, "patterns", kSmall, 100);
  int made = 0;
  while (made < 16) made = group[0].call<int>(1, "made");
  EXPECT_EQ(made, 16);
  EXPECT_EQ(drain(std::move(stream)), 100);
}

TEST_P(Streams, ItemsKeepTheirReferencesAlive) {
  Cluster group(2, GetParam());
  group[1].serve("kept", [&]() -> Generator<Reference> {
    for (int i = 0; i < 40; ++i) co_yield group[1].keep(i);
  });
  int taken = 0;
  for (const Reference& item : group[0].stream<Reference>(1, "kept"))
    EXPECT_EQ(group[0].fetch<int>(item), taken++);
  EXPECT_TRUE(eventually([&] { return group[1].stats().kept_values == 0; }));
}

TEST_P(Streams, EitherEndLearnsThatTheOtherHasGone) {
  Production production;
  Cluster group(3, GetParam());
  serve_patterns(group[1], production);
  auto abandoned = group[2].stream(1, "patterns", kSmall, kEndless);
  auto orphaned = group[0].stream(1, "patterns", kSmall, kEndless);
  ASSERT_TRUE(abandoned.next() && orphaned.next());
  group.destroy(2);
  EXPECT_TRUE(eventually([&] { return production.closed == 1; }));
  group.destroy(1);
  EXPECT_EQ(production.closed, 2);
  EXPECT_MAY_HAVE_RUN(PeerLostError, "patterns", drain(std::move(orphaned)));
}

TEST_P(Streams, ShutdownWaitsForAnOpenStream) {
  Production production;
  Cluster group(2, GetParam());
  serve_patterns(group[1], production);
  auto stream = group[0].stream<Tensor>(1, "patterns", kSmall, 100);
  auto ended = std::async(std::launch::async, [&] { group.shutdown(); });
  EXPECT_EQ(ended.wait_for(kBrief), std::future_status::timeout);
  EXPECT_EQ(drain(std::move(stream)), 100);
}

TEST(Stream, ThatNobodyReadsHoldsUpShutdownForOneCallTimeout) {
  Production production;
  Cluster group(2, "shm", [](Options& options) { options.call_timeout = kBrief; });
  serve_patterns(group[1], production);
  auto stream = group[0].stream<Tensor>(1, "patterns", kSmall, kEndless);
  // Otherwise it could time out before its generator has started.
  EXPECT_TRUE(eventually([&] { return production.made != 0; }));
  group.shutdown();
  EXPECT_EQ(production.closed, 1);
  EXPECT_FAILS(TimeoutError, "no item was taken", drain(std::move(stream)));
}

}  // namespace
}  // namespace tensorcall::test
