// CallOptions::into: a result goes into the caller's own tensors, which nothing writes once the call has
// failed.
#include <cstring>
#include <future>
#include <thread>

#include "tests/agents/support.h"

namespace tensorcall::test {
namespace {

using Into = OnEachTransport;
RUN_ON_EACH_TRANSPORT(Into);

// Floats. A reply of this size is a large frame.
constexpr Int kMedium = 100'000;

Tensor blank(Int size) {
  Tensor tensor = Tensor::empty({size}, DType::float32);
  std::memset(tensor.data(), 0, tensor.nbytes());
  return tensor;
}

bool is_blank(const Tensor& tensor) { return Value(tensor) == Value(blank(tensor.numel())); }

const void* elements_of(const Value& tensor) { return tensor.as<Tensor>().data(); }

TEST_P(Into, TheResultHasTheTargetsAndTheirNewElements) {
  for (const bool checksums : {false, true}) {
    Cluster cluster(2, GetParam(), [&](Options& options) { options.checksums = checksums; });
    const Tensor weight = blank(kMedium);
    const Tensor bias = blank(3);
    const Value into = Value::dict({{"bias", bias}, {"rest", {}}, {"weight", weight}});
    const Value sent = Value::dict(
        {{"weight", pattern(kMedium, 1)}, {"bias", pattern(3, 2)}, {"rest", pattern(kMedium, 3)}});
    auto future = cluster[0].with_options({.into = into}).call_async(1, "echo", sent);
    future.wait();
    // Nothing has been copied yet.
    if (GetParam() == "tcp") {
      EXPECT_TRUE(has_pattern(weight, kMedium, 1) && has_pattern(bias, 3, 2));
    }
    const Value result = future.get();
    EXPECT_EQ(result, sent);
    EXPECT_EQ(elements_of(*result.find("weight")), weight.data());
    EXPECT_EQ(elements_of(*result.find("bias")), bias.data());
  }
}

TEST_P(Into, WhatCannotArriveInPlaceIsCopied) {
  Cluster cluster(2, GetParam());
  cluster[1].serve("zipped", [](Value value) { return value; }, {.mode = Mode::tensor_zip});
  const Value sent = Value::list({Tensor(pattern(kMedium).buffer(), DType::float32, {100, kMedium / 100})});
  const auto expect_stored = [&](const Shape& strides, int rank, const char* function, CallOptions options) {
    options.into =
        Value::list({Tensor(blank(kMedium).buffer(), DType::float32, {100, kMedium / 100}, strides)});
    cluster[0].with_options(options).call(rank, function, sent);
    EXPECT_EQ(options.into, sent);
  };
  expect_stored({1, 100}, 1, "echo", {});
  expect_stored({}, 1, "zipped", {});
  expect_stored({}, 0, "echo", {});
  expect_stored({}, 1, "echo", {.retry = Retry()});
}

TEST_P(Into, TiedTensorsAndTiedTargets) {
  Cluster cluster(2, GetParam());
  const Tensor sent = pattern(kMedium, 1);
  const auto echo = [&](const Value& first, const Value& second, const Tensor& other) {
    return cluster[0]
        .with_options({.into = Value::list({first, second})})
        .call(1, "echo", Value::list({sent, other}));
  };
  const Tensor tied = blank(kMedium);
  EXPECT_EQ(echo(tied, tied, sent), Value::list({sent, sent}));
  EXPECT_EQ(echo(blank(kMedium), blank(kMedium), sent), Value::list({sent, sent}));
  EXPECT_EQ(echo(tied, tied, sent.clone()), Value::list({sent, sent}));
  EXPECT_NE(elements_of(echo(tied, {}, sent).items()[1]), tied.data());
  EXPECT_MAY_HAVE_RUN(SerializationError, "share memory", echo(tied, tied, pattern(kMedium, 2)));
}

TEST_P(Into, AResultThatDoesNotFitWritesNothing) {
  Cluster cluster(2, GetParam());
  const Tensor first = blank(kMedium);
  const Caller caller = cluster[0].with_options({.into = Value::dict({{"a", first}, {"b", blank(2)}})});
  const auto echo = [&](const char* key, const Value& second) {
    caller.call(1, "echo", Value::dict({{"a", pattern(kMedium)}, {key, second}}));
  };
  EXPECT_MAY_HAVE_RUN(SerializationError,
                      "at the key 'b', expected float32 of shape [2], found float32 of shape [3]",
                      echo("b", pattern(3)));
  EXPECT_MAY_HAVE_RUN(SerializationError, "lacks the key 'b'", echo("c", pattern(2)));
  EXPECT_MAY_HAVE_RUN(SerializationError, "found str", caller.call(1, "echo", "text"));
  EXPECT_TRUE(is_blank(first));
}

TEST(IntoIsRefused, ForWhatItCannotServe) {
  Cluster cluster(1, "tcp");
  const Tensor memory = blank(8);
  EXPECT_FAILS(UsageError, "has gaps",
               cluster[0].with_options({.into = Tensor(memory.buffer(), DType::float32, {4}, {2})}));
  EXPECT_FAILS(UsageError, "has a str", cluster[0].with_options({.into = Value::list({"text"})}));
  const Caller caller = cluster[0].with_options({.into = memory});
  EXPECT_FAILS(UsageError, "a stream", std::ignore = caller.stream(0, "echo"));
  EXPECT_FAILS(UsageError, "call_all", caller.call_all({0}, "echo"));
  EXPECT_FAILS(UsageError, "a collective", caller.broadcast(memory, 0));
}

// A call may also succeed before it can be ended, which proves nothing but is no fault.
TEST_P(Into, IsNotWrittenOnceItsCallHasEndedOrItsFutureHasGone) {
  Cluster cluster(2, GetParam());
  const Tensor weights = pattern(2 * kLarge);
  cluster[1].serve("weights", [weights] { return Tensor::view(weights.data<float>(), weights.shape()); });
  const Tensor memory = blank(2 * kLarge);
  const Caller caller = cluster[0].with_options({.into = Tensor::view(memory.data<float>(), memory.shape())});
  const auto received = [&] { return cluster[0].stats(1).received.wire_bytes; };
  const auto once_it_arrives = [&] {
    const std::uint64_t before = received();
    auto future = caller.call_async(1, "weights");
    while (received() < before + (1 << 20) && !future.ready()) std::this_thread::yield();
    return future;
  };
  const std::vector<std::function<void()>> endings = {
      [&] { once_it_arrives().cancel(); }, [&] { once_it_arrives(); },
      [&] { caller.with_options({.timeout = 3ms}).call_async(1, "weights").wait(); }};
  for (const auto& end_a_call : endings) {
    end_a_call();
    std::memset(memory.data(), 0, memory.nbytes());
    EXPECT_EQ(cluster[0].call(1, "weights"), weights);
    EXPECT_TRUE(is_blank(memory));
  }
  EXPECT_EQ(caller.call(1, "weights"), weights);
}

TEST_P(Into, AContinuationWhoseFutureWasDroppedGetsOwningTargetsButNoViews) {
  Gate gate;
  Cluster cluster(2, GetParam());
  cluster[1].serve("later", [&] {
    gate.pass();
    return pattern(kMedium);
  });
  const auto start = [&](const Tensor& target) {
    const auto outcome = std::make_shared<std::promise<bool>>();
    cluster[0].with_options({.into = target}).call_async(1, "later").then([outcome](Future<> reply) {
      outcome->set_value(fails(typeid(CancelledError), "future was dropped", [&] { reply.get(); }));
    });
    return outcome->get_future();
  };
  const Tensor owned = blank(kMedium);
  const Tensor viewed = blank(kMedium);
  auto owner_is_refused = start(owned);
  auto view_is_refused = start(Tensor::view(viewed.data<float>(), viewed.shape()));
  gate.open();
  EXPECT_FALSE(owner_is_refused.get());
  EXPECT_TRUE(view_is_refused.get());
  EXPECT_TRUE(has_pattern(owned, kMedium) && is_blank(viewed));
}

}  // namespace
}  // namespace tensorcall::test
