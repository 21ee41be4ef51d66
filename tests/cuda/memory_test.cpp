// How much GPU memory and pinned memory transfers take, and what happens when there is none.

#include <deque>

#include "tests/cuda/team.h"

namespace tensorcall::test {
namespace {

using Memory = OnRoutes;
RUN_ON_ROUTES(Memory, Route::ipc, Route::host, Route::two_agents);

// Bytes that are free on cuda:0, and all that it has.
std::pair<Int, Int> free_and_total() {
  const OnGpu gpu;
  std::size_t free = 0;
  std::size_t total = 0;
  DRIVER(cuMemGetInfo, &free, &total);
  return {free, total};
}

// A real driver can only tell what the whole machine uses, which is less exact.
Int bytes_in_use(Pair& pair) {
  return is_stand_in() ? pair.total_count("mapped_bytes") : -free_and_total().first;
}
Int slack() { return is_stand_in() ? 16 * kMiB : 128 * kMiB; }

void echo_many(Pair& pair, const Tensor& source, int count) {
  std::deque<Future<>> calls;
  for (int i = 0; i < count; ++i) {
    calls.push_back(pair.start("echo", source));
    if (calls.size() < 16) continue;
    calls.front().get();
    calls.pop_front();
  }
  for (Future<>& call : calls) call.get();
}

TEST_P(Memory, ItStaysFlatOverTenThousandTransfers) {
  Pair pair(GetParam());
  const Tensor source = pair.memory.upload(pattern(kSome));
  echo_many(pair, source, 100);
  const Int before = bytes_in_use(pair);
  const Int events = is_stand_in() ? pair.total_count("events") : 0;
  echo_many(pair, source, 5000);
  EXPECT_LE(bytes_in_use(pair) - before, slack());
  EXPECT_TRUE(matches(pair.echo(source), pattern(kSome)));
  if (is_stand_in()) {
    EXPECT_LE(pair.total_count("events") - events, 500);
  }
}

TEST_P(Memory, GiftsFailedCallsAndUnreadResultsComeBackToThePool) {
  Pair pair(GetParam());
  const Tensor source = pair.memory.upload(pattern(kChunk));
  pair.warm_up(source);
  const Int before = bytes_in_use(pair);
  // Enough that each would show, if it leaked.
  for (Int sent = 0; sent < 2 * slack(); sent += kMiB) {
    pair.call("drop", give(pair.agent().allocate({kChunk}, DType::float32, Device::cuda(0))));
    EXPECT_THROW(pair.call("no such function", source), UnknownFunctionError);
    pair.start("echo", source).wait();
  }
  EXPECT_LE(bytes_in_use(pair) - before, slack());
}

TEST_P(Memory, SmallTensorsThatAreKeptShareBlocks) {
  constexpr int kCount = 300;
  Pair pair(GetParam());
  const Tensor source = pair.memory.upload(filled(4, 0));
  pair.warm_up(source);
  const Int before = bytes_in_use(pair);
  for (int i = 0; i < kCount; ++i) {
    queue_fill(source, static_cast<float>(i));
    pair.agent().send(pair.peer, "keep", list_of(source));
  }
  const std::vector<Tensor> kept = pair.kept();
  EXPECT_LE(bytes_in_use(pair) - before, slack());
  ASSERT_EQ(kept.size(), kCount);
  for (int i = 0; i < kCount; ++i) ASSERT_TRUE(matches(kept[i], filled(4, static_cast<float>(i)))) << i;
}

TEST_P(Memory, ATensorThatIsKeptDoesNotTakeAMuchLargerIdleBlock) {
  REQUIRE_STAND_IN();
  Pair pair(GetParam());
  const Tensor large = pair.memory.upload(pattern(16 * kChunk));
  const Tensor kept = pair.memory.upload(pattern(kChunk));
  pair.warm_up(large);
  const Int before = bytes_in_use(pair);
  for (int i = 0; i < 12; ++i) {
    pair.keep(kept);
    pair.call("drop", large);
  }
  // Both ends map a block, and a few large ones may be on their way back.
  EXPECT_LE(bytes_in_use(pair) - before, 2 * (12 * 2 + 3 * 16) * kMiB);
}

TEST_P(Memory, AllOfItGoesWithTheAgentAndItsLastTensor) {
  REQUIRE_STAND_IN();
  const Int before = stand_in_count("mapped_bytes");
  Tensor result;
  {
    Pair pair(GetParam());
    pair.warm_up(pair.memory.upload(pattern(kChunk)));
    result = pair.make(kSome);
  }
  EXPECT_TRUE(matches(result, pattern(kSome)));
  result = {};
  EXPECT_TRUE(eventually([&] { return stand_in_count("mapped_bytes") <= before; }));
}

// A broadcast view can be larger than the GPU at no cost, so these tests starve nobody else.
TEST_P(Memory, RunningOutWhileSendingFailsThatCallOnly) {
  const Settings unlimited{.limits = {.max_message_bytes = ~std::uint64_t{0}}};
  Pair pair(GetParam(), {unlimited}, unlimited);
  const Tensor row = pair.memory.upload(pattern(kMiB));
  const Int rows = 2 * free_and_total().second / static_cast<Int>(row.nbytes());
  Future<> earlier = pair.start("echo", row);
  EXPECT_FAILS(DeviceError, "memory",
               pair.start("echo", Tensor(row.buffer(), row.dtype(), {rows, kMiB}, {0, 1})));
  EXPECT_FAILS(DeviceError, "memory", pair.call("repeat", rows));
  EXPECT_FAILS(DeviceError, "memory", pair.agent().allocate({rows, kMiB}, row.dtype(), row.device()));
  EXPECT_TRUE(matches(earlier.get().as<Tensor>(), pattern(kMiB)));
  EXPECT_TRUE(matches(pair.echo(row), pattern(kMiB)));
}

Member with_small_gpu() {
  return {
      .variables = {{"STAND_IN_CUDA_MACHINE", "small"}, {"STAND_IN_CUDA_MEMORY", std::to_string(32 * kMiB)}}};
}

TEST(SmallGpu, RunningOutWhileReceivingFailsThatCallOnly) {
  REQUIRE_STAND_IN();
  Pair pair(Route::host, with_small_gpu());
  const Tensor small = pair.memory.upload(pattern(kSome));
  pair.keep(small);
  EXPECT_FAILS(DeviceError, "memory", pair.keep(pair.memory.upload(pattern(40 * kChunk))));
  pair.keep(small);
  ASSERT_EQ(pair.kept().size(), 2);
  for (const Tensor& kept : pair.kept()) EXPECT_TRUE(matches(kept, pattern(kSome)));
}

TEST(SmallGpu, IdleBlocksMakeRoomForAnotherSize) {
  REQUIRE_STAND_IN();
  Pair pair(Route::host, with_small_gpu());
  for (const Int chunks : {10, 14, 20}) {
    const Tensor host = pattern(chunks * kChunk);
    EXPECT_TRUE(matches(pair.seen(pair.memory.upload(host)), host)) << chunks;
  }
}

}  // namespace
}  // namespace tensorcall::test
