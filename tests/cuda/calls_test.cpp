// Limits, captures, credit and shutdown, for calls that hold CUDA tensors.

#include "tests/cuda/team.h"

namespace tensorcall::test {
namespace {

using Calls = OnRoutes;
RUN_ON_EACH_PATH(Calls);

TEST_P(Calls, CudaTensorsCountTowardsTheReceiversLimits) {
  const Settings strict{.limits = {.max_message_bytes = kMiB, .max_tensors = 2}};
  Pair pair(GetParam(), {strict}, GetParam() == Route::self ? strict : Settings());
  const auto some = [&] { return pair.memory.upload(pattern(kSome)); };
  EXPECT_FAILS(SerializationError, "max_message_bytes", pair.echo(pair.memory.upload(pattern(kChunk + 1))));
  EXPECT_FAILS(SerializationError, "max_tensors", pair.call("echo", std::vector{some(), some(), some()}));
  EXPECT_TRUE(matches(pair.echo(some()), pattern(kSome)));
}

TEST_P(Calls, SendingOnACapturingStreamLeavesTheCaptureSound) {
  Pair pair(GetParam());
  const OnStream scope(Stream::side);
  const Tensor source = pair.memory.upload(pattern(kSome));
  const OnGpu gpu;
  DRIVER(cuStreamBeginCapture, handle_of(Stream::side), CU_STREAM_CAPTURE_MODE_GLOBAL);
  EXPECT_FAILS(DeviceError, "captur", pair.start("echo", source));
  CUgraph graph = nullptr;
  DRIVER(cuStreamEndCapture, handle_of(Stream::side), &graph);
  DRIVER(cuGraphDestroy, graph);
  EXPECT_TRUE(matches(pair.echo(source), pattern(kSome)));
}

// PyTorch captures in this mode, in which an allocation or a query by any thread spoils the graph.
TEST_P(Calls, TransfersOnOtherStreamsLeaveACaptureSound) {
  Pair pair(GetParam());
  const OnStream scope(Stream::side);
  const Tensor source = pair.memory.upload(pattern(kSome));
  const OnGpu gpu;
  DRIVER(cuStreamBeginCapture, handle_of(Stream::other_side), CU_STREAM_CAPTURE_MODE_GLOBAL);
  Tensor back;
  EXPECT_NO_THROW(back = pair.echo(source));
  CUgraph graph = nullptr;
  DRIVER(cuStreamEndCapture, handle_of(Stream::other_side), &graph);
  DRIVER(cuGraphDestroy, graph);
  EXPECT_TRUE(matches(back, pattern(kSome)));
}

TEST_P(Calls, TensorsThatAreKeptOrExceedTheCreditBlockNobody) {
  const Settings tight{.credit_bytes = kMiB};
  Pair pair(GetParam(), {tight}, tight);
  std::array<Future<>, 6> calls;
  for (int i = 0; i < 6; ++i)
    calls.at(i) = pair.start("keep", list_of(pair.memory.upload(pattern(i * kChunk / 2, i))));
  const std::vector<Tensor> kept = pair.kept();
  ASSERT_EQ(kept.size(), calls.size());
  for (int i = 0; i < 6; ++i) EXPECT_TRUE(matches(kept[i], pattern(i * kChunk / 2, i)));
}

TEST_P(Calls, ShutdownCompletesTheTransfersInFlight) {
  Pair pair(GetParam());
  const Tensor source = pair.memory.upload(pattern(4 * kChunk));
  std::array<Future<>, 4> calls;
  for (Future<>& call : calls) call = pair.start("echo", source);
  pair.agent().send(pair.peer, "drop", source);
  pair.team.shutdown();
  for (Future<>& call : calls) EXPECT_TRUE(matches(call.get().as<Tensor>(), pattern(4 * kChunk)));
}

TEST_P(Calls, DestroyingAnAgentEndsItsTransfersWholeOrNotAtAll) {
  Pair pair(GetParam());
  const Tensor source = pair.memory.upload(pattern(4 * kChunk));
  std::array<Future<>, 6> calls;
  for (Future<>& call : calls) call = pair.start("echo", source);
  calls[0].wait();
  pair.team.destroy(0);
  pair.team.destroy(pair.peer);
  EXPECT_TRUE(matches(calls[0].get().as<Tensor>(), pattern(4 * kChunk)));
  for (Future<>& call : std::span(calls).subspan(1)) {
    try {
      EXPECT_TRUE(matches(call.get().as<Tensor>(), pattern(4 * kChunk)));
    } catch (const PeerLostError&) {
    }
  }
}

}  // namespace
}  // namespace tensorcall::test
