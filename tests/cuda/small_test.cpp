// Messages so small that their CUDA tensors travel within them, with no copy within a GPU.

#include "tests/cuda/team.h"

namespace tensorcall::test {
namespace {

using Small = OnRoutes;
RUN_ON_EACH_PATH(Small);

// The most floats that such a message holds.
constexpr Int kSmall = 8192;

TEST_P(Small, TensorsArriveBetweenOthersAndCountOnTheConnectionsPath) {
  Pair pair(GetParam());
  const std::vector expected{pattern(1, 1), pattern(kChunk, 2), pattern(0), pattern(kSmall - 1, 3),
                             pattern(7, 4)};
  std::vector sent = expected;
  for (const int i : {0, 2, 3}) sent[i] = pair.memory.upload(expected[i]);
  const auto back = pair.call<std::vector<Tensor>>("echo", sent);
  for (std::size_t i = 0; i != sent.size(); ++i) {
    EXPECT_EQ(back.at(i).device(), sent[i].device()) << i;
    EXPECT_TRUE(matches(back.at(i), expected[i])) << i;
  }
  EXPECT_GE(pair.sent(path_of(GetParam())), 2);
  EXPECT_EQ(pair.sent(CudaPath::host) != 0, GetParam() == Route::host);
}

TEST_P(Small, OnlyALargerMessageIsCopiedWithinTheGpu) {
  REQUIRE_STAND_IN();
  Pair pair(GetParam());
  for (const Int size : {kSmall, kSmall + 1}) {
    const Tensor source = pair.memory.upload(pattern(size));
    const Int copied = pair.total_count("copied_bytes");
    EXPECT_TRUE(matches(pair.echo(source), pattern(size)));
    EXPECT_EQ(pair.total_count("copied_bytes") != copied, size > kSmall);
  }
}

// There are more of them than there are slots.
TEST_P(Small, CallsFollowAStalledStreamAndDoNotWaitForIt) {
  constexpr int kCalls = 80;
  Pair pair(GetParam());
  const OnStream scope(Stream::side);
  const Tensor source = pair.memory.upload(filled(kSmall, -1));
  pair.warm_up(source);
  Stall stall;
  std::vector<Future<>> calls;
  for (int i = 0; i != kCalls; ++i) {
    queue_fill(source, static_cast<float>(i));
    calls.push_back(pair.start("download", source));
  }
  queue_fill(source, -1);
  EXPECT_FALSE(calls.front().wait(kBrief));
  stall.end();
  for (int i = 0; i != kCalls; ++i)
    EXPECT_TRUE(matches(calls[i].get().as<Tensor>(), filled(kSmall, static_cast<float>(i)))) << i;
}

TEST_P(Small, AResultArrivesWhileTheCallersStreamIsStalled) {
  Pair pair(GetParam());
  const OnStream scope(Stream::side);
  pair.make(kSmall);
  auto call = pair.agent().call_async<Tensor>(pair.peer, "make", kSmall, 5, Handover::copy);
  ASSERT_TRUE(call.wait(kWaitLimit));
  Stall stall;
  const Tensor result = call.get();
  stall.end();
  EXPECT_TRUE(matches(result, pattern(kSmall, 5)));
}

TEST(SmallOnTheCpu, AReceiverThatAsksForCpuTensorsGetsThem) {
  Pair pair(Route::ipc, {{.receive_cuda_on = Device::cpu()}});
  const Tensor back = pair.echo(pair.memory.upload(pattern(kSmall)));
  EXPECT_TRUE(back.device().is_cpu());
  EXPECT_TRUE(matches(back, pattern(kSmall)));
}

}  // namespace
}  // namespace tensorcall::test
