// Calls and one-way sends: what arrives, in which mode, and each way to fail.

#include <stdexcept>

#include "tests/agents/support.h"

namespace tensorcall::test {
namespace {

using testing::HasSubstr;
using StateDict = std::map<std::string, Tensor>;
using Calls = OnEachTransport;
RUN_ON_EACH_TRANSPORT(Calls);

TEST_P(Calls, ReachPeersByRankOrName) {
  Cluster group(3, GetParam(), [](Options& options) { options.name = options.rank == 2 ? "server" : ""; });
  for (int rank = 0; rank < 3; ++rank) group[rank].serve("rank", [rank] { return rank; });
  EXPECT_EQ(group[0].stats(1).transport, "");
  EXPECT_EQ(group[0].call<int>(1, "rank"), 1);
  EXPECT_EQ(group[1].call<int>("server", "rank"), 2);
  EXPECT_EQ(group[2].call<int>(std::string("worker0"), "rank"), 0);
  EXPECT_EQ(group[0].stats("worker1").transport, GetParam());
  EXPECT_EQ(group[1].rank_of("server"), 2);
  EXPECT_EQ(group[1].name_of(2), "server");
  EXPECT_FAILS(UsageError, "no rank 3", group[0].call(3, "rank"));
  EXPECT_FAILS(UsageError, "no rank -1", group[0].call_async(-1, "rank"));
  EXPECT_FAILS(UsageError, "named 'nobody'", group[0].send("nobody", "rank"));
}

TEST_P(Calls, ConvertArgumentsAndResults) {
  Cluster group(2, GetParam());
  group[1].serve("describe", [](const std::string& name, std::vector<Int> shape, double scale) {
    return std::pair(name + "!", scale * static_cast<double>(shape.at(1)));
  });
  group[1].serve("nothing", [] {});
  using Result = std::pair<std::string, double>;
  EXPECT_EQ(group[0].call<Result>(1, "describe", "fc", std::vector<Int>{2, 3}, 0.5), Result("fc!", 1.5));
  EXPECT_TRUE(group[0].call(1, "nothing").is_none());
  group[0].call_async<void>(1, "nothing").get();
}

TEST_P(Calls, CopyTensorsEvenToSelf) {
  Cluster group(2, GetParam());
  for (const int peer : {0, 1}) {
    group[peer].serve("overwrite", [](Tensor tensor) {
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(tensor.data()) % Buffer::kAlignment, 0);
      fill(tensor, 7);
      return tensor;
    });
    for (const Int size : {Int{1}, Int{5000}, Int{300000}, kLarge}) {
      const Tensor mine = pattern(size);
      EXPECT_TRUE(has_pattern(group[0].call<Tensor>(peer, "overwrite", mine), size, 7));
      EXPECT_TRUE(has_pattern(mine, size));
    }
  }
  EXPECT_EQ(group[0].stats(0).transport, "self");
}

TEST_P(Calls, ComeFromManyThreadsInBothDirections) {
  Cluster group(2, GetParam());
  in_parallel(8, [&](int thread) {
    for (int i = 0; i < 200; ++i) {
      const int number = thread * 1000 + i;
      ASSERT_EQ(group[thread % 2].call<int>(1 - thread % 2, "echo", number), number);
      if (i % 50 != 0) continue;
      auto tensor = group[thread % 2].call_async<Tensor>(i / 50 % 2, "echo", pattern(100000, number));
      ASSERT_TRUE(has_pattern(tensor.get(), 100000, number));
    }
  });
}

TEST_P(Calls, CarryRawMessages) {
  Cluster group(2, GetParam());
  group[1].serve("raw", [](Message message) { return message; });
  const Bytes payload(std::string_view("\0\xff own", 6));
  EXPECT_TRUE(group[0].call<Message>(1, "raw", Message{payload}).payload == payload);
  EXPECT_EQ(group[0].stats(1).sent.messages(Mode::payload_only), 1);
  const auto back = group[0].call<Message>(1, "raw", Message{payload, {pattern(3), pattern(50000, 1)}});
  EXPECT_TRUE(back.payload == payload);
  EXPECT_TRUE(has_pattern(back.tensors.at(1), 50000, 1));
}

TEST_P(Calls, UseTheModeThatSuitsThemUnlessOneIsForced) {
  using Counts = std::array<std::uint64_t, 3>;
  Cluster group(2, GetParam());
  group[1].serve("pickled", [](Value value) { return value; }, {.mode = Mode::pickle});
  const Value state = Value::from(StateDict{{"weight", pattern(10)}});
  for (const Value& value : {Value(Bytes(std::string_view("ack"))), state, Value(1)}) {
    EXPECT_TRUE(group[0].call(1, "echo", value) == value);
  }
  EXPECT_EQ(group[0].stats(1).sent.messages_by_mode, (Counts{1, 1, 1}));
  EXPECT_TRUE(group[0].with_options({.mode = Mode::pickle}).call(1, "echo", state) == state);
  EXPECT_EQ(group[0].stats(1).sent.messages_by_mode, (Counts{1, 1, 2}));
  EXPECT_TRUE(group[0].call(1, "pickled", state) == state);
  EXPECT_EQ(group[0].stats(1).received.messages_by_mode, (Counts{1, 2, 2}));
  EXPECT_FAILS(SerializationError, "'echo' on rank 1",
               group[0].with_options({.mode = Mode::tensor_zip}).call(1, "echo", 1));
}

TEST_P(Calls, WorkWhenOneSideAddsChecksums) {
  Cluster group(2, GetParam(), [](Options& options) { options.checksums = options.rank == 0; });
  const Value state = Value::from(StateDict{{"weight", pattern(100000)}});
  for (const Value& value : {Value(), Value(Bytes(std::string_view("ack"))), state, Value(pattern(100000))}) {
    EXPECT_TRUE(group[0].call(1, "echo", value) == value);
    EXPECT_TRUE(group[1].call(0, "echo", value) == value);
  }
}

TEST_P(Calls, FailWithAnErrorThatNamesThePeerTheFunctionAndTheCause) {
  Cluster group(2, GetParam());
  Agent& agent = group[0];
  group[1].serve("add", [](Int a, Int b) { return a + b; });
  EXPECT_FAILS(UnknownFunctionError, "'sub' on rank 1 (worker1)", agent.call(1, "sub"));
  EXPECT_FAILS(UnknownFunctionError, "It serves 'echo', 'add'", agent.call_async(1, "sub").get());
  EXPECT_FAILS(WrongArgumentsError, "takes 2 arguments, and got 1", agent.call(1, "add", 1));
  EXPECT_FAILS(WrongArgumentsError, "argument 2", agent.call(1, "add", 1, "two"));
  EXPECT_FAILS(TypeError, "'add' on rank 1", agent.call<std::string>(1, "add", 1, 2));
  EXPECT_FAILS(UsageError, "served already", group[1].serve("add", [] {}));
  EXPECT_FAILS(UsageError, "must be positive", agent.with_options({.timeout = 0s}));
  EXPECT_EQ(agent.call<Int>(1, "add", 1, 2), 3);
}

TEST_P(Calls, BringBackTheTypeAndTextOfAnException) {
  Cluster group(2, GetParam());
  group[1].serve("throw", [] { throw std::out_of_range("row 7"); });
  group[1].serve("throw int", [] { throw 7; });
  try {
    group[0].call(1, "throw");
    ADD_FAILURE();
  } catch (const RemoteError& error) {
    EXPECT_EQ(error.type_name(), "std::out_of_range");
    EXPECT_EQ(error.text(), "row 7");
    EXPECT_THAT(error.what(), HasSubstr("'throw' on rank 1"));
  }
  EXPECT_FAILS(RemoteError, "threw int", group[0].call(1, "throw int"));
}

TEST_P(Calls, SeeALibraryErrorInTheHandlerAsARemoteError) {
  Cluster group(2, GetParam());
  group[1].serve("relay", [&](const std::string& function) { return group[1].call(0, function); });
  group[1].serve("time out", [] { throw TimeoutError("not yours"); });
  group[1].serve("shut down", [&] { group[1].shutdown(); });
  EXPECT_FAILS(RemoteError, "UnknownFunctionError", group[0].call(1, "relay", "missing"));
  EXPECT_FAILS(RemoteError, "WrongArgumentsError", group[0].call(1, "relay", "echo"));
  EXPECT_FAILS(RemoteError, "TimeoutError: not yours", group[0].call(1, "time out"));
  EXPECT_FAILS(RemoteError, "cannot call shutdown", group[0].call(1, "shut down"));
}

TEST_P(Calls, PastTheReceiversLimitsFailAlone) {
  Cluster group(2, GetParam(), [](Options& options) {
    if (options.rank == 1) options.limits = {.max_message_bytes = 4096, .max_tensors = 2, .max_depth = 4};
  });
  Value deep = 1;
  for (int i = 0; i < 10; ++i) deep = Value::list({deep});
  group[0].serve("large", [] { return pattern(5000); });
  group[0].serve("deep", [&deep] { return deep; });
  group[0].serve("rant", [] { throw std::runtime_error(std::string(100000, 'x')); });
  EXPECT_FAILS(SerializationError, "max_message_bytes", group[0].call(1, "echo", pattern(5000)));
  EXPECT_FAILS(SerializationError, "max_tensors",
               group[0].call(1, "echo", pattern(1), pattern(2), pattern(3)));
  EXPECT_FAILS(SerializationError, "max_depth", group[0].call(1, "echo", deep));
  EXPECT_FAILS(SerializationError, "it ran, but", group[1].call(0, "large"));
  EXPECT_FAILS(SerializationError, "cannot read the result", group[1].call(0, "deep"));
  EXPECT_FAILS(RemoteError, "xxx", group[1].call(0, "rant"));
  EXPECT_EQ(group[0].call<int>(1, "echo", 1), 1);
}

TEST_P(Calls, OddNamesAndHugeViewsGiveTypedErrorsWithTheirWholeText) {
  Cluster group(2, GetParam());
  static constexpr float kOne = 1;
  const Tensor huge = Tensor::view(&kOne, {std::int64_t{1} << 40}, {0});
  group[1].serve("huge", [&] { return Value(huge); });
  const std::string odd("a\0\x1b\xff", 4);
  EXPECT_FAILS(SerializationError, "max_message_bytes", group[0].call(1, "echo", huge));
  EXPECT_FAILS(SerializationError, "max_message_bytes", group[0].call(1, "huge"));
  EXPECT_FAILS(UnknownFunctionError, R"('a\x00\x1b\xff' on rank 1)", group[0].call(1, odd));
  EXPECT_FAILS(UsageError, R"(named 'a\x00\x1b\xff')", group[0].call(odd, "echo"));
}

TEST_P(Calls, OneWayFailuresAreLoggedAndCounted) {
  Cluster group(2, GetParam(), [](Options& options) { options.limits.max_message_bytes = 4096; });
  group[1].serve("throw", [] { throw std::runtime_error("no luck"); });
  group[0].send(1, "echo", 1);
  group[0].send(1, "throw");
  group[0].send(1, "missing");
  group[0].send(1, "echo");
  group[0].send(1, "echo", pattern(5000));
  group.shutdown();
  EXPECT_EQ(group[0].stats(1).failed_sends, 4);
  for (const char* text :
       {"'throw' on rank 1", "no luck", "'missing'", "wrong arguments", "max_message_bytes"}) {
    EXPECT_THAT(group.log(), HasSubstr(text));
  }
}

TEST_P(Calls, OneWayMemoryIsReusableOnReturn) {
  std::atomic<int> intact{0};
  Cluster group(2, GetParam());
  group[1].serve("check", [&](const Tensor& tensor, int seed) {
    intact += has_pattern(tensor, tensor.numel(), seed) ? 1 : 0;
  });
  for (const Int size : {Int{100}, Int{40000}, kLarge}) {
    const Tensor owned = pattern(size);
    for (int seed = 0; seed < 4; ++seed) {
      fill(owned, seed);
      group[0].send(1, "check", seed % 2 == 0 ? owned : Tensor::view(owned.data<float>(), {size}), seed);
    }
    fill(owned, 99);
  }
  group.shutdown();
  EXPECT_EQ(intact, 12);
}

}  // namespace
}  // namespace tensorcall::test
