// Calls that are larger than the stand-in's window of 16 MiB. staging_test.cpp has the steps one by one.

#include "tests/cuda/team.h"

namespace tensorcall::test {
namespace {

using Window = OnRoutes;
RUN_ON_ROUTES(Window, Route::ipc, Route::ipc_beside_tcp, Route::host, Route::two_agents, Route::self);

constexpr Int kLarge = 24 * kChunk + 3;

TEST_P(Window, TensorsOfAllKindsShareIt) {
  Pair pair(GetParam());
  std::vector<Tensor> expected{pattern(kLarge), pattern(0), pattern(5, 1), pattern(3 * kChunk + 1, 2)};
  std::vector<Tensor> sent = expected;
  for (Tensor& tensor : sent) tensor = pair.memory.upload(tensor);
  sent.push_back(expected.emplace_back(pattern(kSome, 3)));
  sent.push_back(share(allocated(pair.agent(), expected.emplace_back(pattern(kSome, 4)))));
  sent.push_back(pair.memory.upload(
      expected.emplace_back(pattern(1000).buffer(), DType::float32, Shape{10, 50}, Shape{100, 1})));
  const auto back = pair.call<std::vector<Tensor>>("echo", sent);
  for (std::size_t i = 0; i != expected.size(); ++i) EXPECT_TRUE(matches(back.at(i), expected[i])) << i;
  EXPECT_EQ(pair.sent(CudaPath::host) != 0, GetParam() == Route::host);
}

TEST_P(Window, SeveralThreadsHaveOneEach) {
  Pair pair(GetParam());
  in_parallel(3, [&](int seed) {
    const Tensor host = pattern(kLarge, seed);
    EXPECT_TRUE(matches(pair.echo(pair.memory.upload(host)), host));
  });
}

using WindowToAProcess = OnRoutes;
RUN_BETWEEN_PROCESSES(WindowToAProcess);

TEST_P(WindowToAProcess, ABlockingCallTakesNoMoreOfItsSendersGpu) {
  REQUIRE_STAND_IN();
  Pair pair(GetParam());
  EXPECT_TRUE(matches(pair.seen(pair.memory.upload(pattern(kLarge))), pattern(kLarge)));
  EXPECT_LE(pair.agent().stats().cuda_pool_bytes, 16 * kMiB);
}

TEST_P(WindowToAProcess, ItReachesAnotherGpu) {
  REQUIRE_TWO_GPUS();
  Pair pair(GetParam(), {{.receive_cuda_on = Device::cuda(1)}});
  const Tensor source = pair.memory.upload(pattern(kLarge));
  EXPECT_EQ(pair.index_at_peer(source), 1);
  EXPECT_TRUE(matches(pair.seen(source), pattern(kLarge)));
}

TEST_P(WindowToAProcess, ACallThatTimesOutNeverDeliversWhatWasWrittenAfterIt) {
  Pair pair(GetParam());
  const Tensor source = pair.memory.upload(pattern(kLarge));
  pair.call("drop", source);
  pair.team.process(1).stop();
  EXPECT_THROW(pair.agent().with_options({.timeout = kBrief}).call(1, "keep", list_of(source)), TimeoutError);
  write(pattern(kLarge, 1), source);
  pair.team.process(1).resume();
  for (const Tensor& kept : pair.kept()) EXPECT_TRUE(matches(kept, pattern(kLarge)));
  EXPECT_TRUE(matches(pair.seen(source), pattern(kLarge, 1)));
}

}  // namespace
}  // namespace tensorcall::test
