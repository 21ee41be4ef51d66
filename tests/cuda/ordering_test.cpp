// Tensors follow the sender's stream and are ready on the receiver's. CMakeLists.txt also runs some of these
// with a driver that ignores events, where they must fail.

#include <cstdlib>
#include <future>

#include "tests/cuda/team.h"

namespace tensorcall::test {
namespace {

using Ordering = OnRoutes;
RUN_ON_EACH_PATH(Ordering);

constexpr std::array kStreams{Stream::standard, Stream::side};
// More chunks than the host path has in flight.
constexpr Int kManyChunks = 5 * kChunk;

// How long a message is given to leave too soon. Where it is meant to, it must not miss its chance.
Duration temptation() { return std::getenv("STAND_IN_CUDA_IGNORES") != nullptr ? kWaitLimit / 2 : kBrief; }

TEST_P(Ordering, ARequestFollowsTheCallersStream) {
  Pair pair(GetParam());
  for (const Stream stream : kStreams) {
    const OnStream scope(stream);
    const Tensor source = pair.memory.upload(filled(kSome, 1));
    pair.warm_up(source);
    Stall stall;
    queue_fill(source, 2);
    Future<> call = pair.start("download", source);
    EXPECT_FALSE(call.wait(temptation()));
    stall.end();
    EXPECT_TRUE(matches(call.get().as<Tensor>(), filled(kSome, 2)));
  }
}

TEST_P(Ordering, TheSourceMayBeOverwrittenAsSoonAsACallHasStarted) {
  Pair pair(GetParam());
  const OnStream scope(Stream::side);
  const Tensor source = pair.memory.upload(filled(kManyChunks, 0));
  std::array<Future<>, 3> calls;
  for (const int i : {0, 1, 2}) {
    calls.at(i) = pair.start("download", source);
    queue_fill(source, static_cast<float>(i + 1));
  }
  for (const int i : {0, 1, 2})
    EXPECT_TRUE(matches(calls.at(i).get().as<Tensor>(), filled(kManyChunks, static_cast<float>(i))));
}

TEST_P(Ordering, AOneWaySendFollowsTheStreamAndDoesNotWaitForIt) {
  // A send of so many CPU bytes would wait until they are written.
  constexpr Int kSize = kChunk / 4 + 1;
  Pair pair(GetParam());
  for (const Stream stream : kStreams) {
    const OnStream scope(stream);
    const Tensor source = pair.memory.upload(filled(kSize, 1));
    pair.warm_up(source);
    Stall stall;
    queue_fill(source, 2);
    pair.agent().send(pair.peer, "keep", list_of(source));
    queue_fill(source, 3);
    stall.end();
    EXPECT_TRUE(matches(pair.kept().back(), filled(kSize, 2)));
  }
}

TEST_P(Ordering, AReplyFollowsTheHandlersStream) {
  Pair pair(GetParam());
  pair.warm_up(pair.memory.upload(filled(kSome, 1)));
  for (const Stream stream : kStreams) {
    pair.call("answer on", stream, kSome, 1, false);
    auto call =
        pair.agent().call_async<Tensor>(pair.peer, "answer on", stream, kSome, 2, true).then(download);
    EXPECT_FALSE(call.wait(temptation()));
    ASSERT_TRUE(eventually([&] { return pair.call<bool>("end stall"); }));
    EXPECT_TRUE(matches(call.get(), filled(kSome, 2)));
  }
}

TEST_P(Ordering, GiveAndShareFollowTheStream) {
  Pair pair(GetParam());
  const OnStream scope(Stream::side);
  pair.warm_up(pair.memory.upload(filled(kSome, 1)));
  for (const bool shared : {false, true}) {
    Tensor tensor = allocated(pair.agent(), filled(kSome, 1));
    // A first share may have to map the memory again.
    if (shared) pair.call("drop", share(tensor));
    Stall stall;
    queue_fill(tensor, 2);
    auto call = pair.agent().call_async<Tensor>(pair.peer, "download",
                                                shared ? share(tensor) : give(std::move(tensor)));
    EXPECT_FALSE(call.wait(kBrief));
    stall.end();
    EXPECT_TRUE(matches(call.get(), filled(kSome, 2)));
  }
}

// Nothing can stall the library's own streams, so these race against them many times.
constexpr int kRaces = 20;

TEST_P(Ordering, AnArgumentIsReadyOnTheHandlersStream) {
  Pair pair(GetParam(), is_stand_in() ? Member{.variables = {{"STAND_IN_CUDA_DELAY_US", "4000"}}} : Member());
  for (int seed = 0; seed < kRaces; ++seed) {
    const Tensor host = pattern(seed == 0 ? kManyChunks : kSome, seed);
    ASSERT_TRUE(matches(pair.seen(pair.memory.upload(host)), host));
  }
}

TEST_P(Ordering, AResultIsReadyOnTheCallersStream) {
  Pair pair(GetParam());
  for (int seed = 0; seed < 2 * kRaces; ++seed) {
    const OnStream scope(kStreams.at(seed % 2));
    const Tensor host = pattern(seed < 2 ? kManyChunks : kSome, seed);
    ASSERT_TRUE(matches(pair.make(host.numel(), seed), host));
  }
}

TEST_P(Ordering, AFuturesResultIsReadyOnTheStreamOfWhoeverTakesIt) {
  Pair pair(GetParam());
  const OnStream scope(Stream::other_side);
  for (int seed = 0; seed < 2 * kRaces; ++seed) {
    Future<Tensor> call = [&] {
      const OnStream starter(Stream::side);
      return pair.agent().call_async<Tensor>(pair.peer, "make", kSome, seed, Handover::copy);
    }();
    const Tensor read = seed % 2 == 0 ? download(call.get()) : call.then(download).get();
    ASSERT_TRUE(matches(read, pattern(kSome, seed)));
  }
}

// Runs `work` on another thread, and ends the stall after it. A real driver may hold it up until then.
void end_after(Stall& stall, const std::function<void()>& work) {
  auto done = std::async(std::launch::async, work);
  done.wait_for(is_stand_in() ? kWaitLimit / 2 : 1s);
  stall.end();
  done.get();
}

// Drops `tensor` while a stalled stream has yet to read it, and returns what that stream reads.
Tensor read_after_dropping(Pair& pair, Tensor tensor, const std::function<void()>& use_more_memory) {
  const Tensor copy = pair.memory.upload(filled(tensor.numel(), 0));
  queue_copy(copy, pair.memory.upload(filled(tensor.numel(), 0)));
  Stall stall;
  queue_copy(tensor, copy);
  tensor = {};
  end_after(stall, use_more_memory);
  return download(copy);
}

TEST_P(Ordering, AReceivedTensorIsNotReusedWhileItsStreamStillReadsIt) {
  Pair pair(GetParam());
  const Tensor other = pair.memory.upload(pattern(kSome, 2));
  const OnStream scope(Stream::side);
  const Tensor read = read_after_dropping(pair, pair.make(kSome, 1), [&] {
    for (int i = 0; i < 10; ++i) download(pair.echo(other));
  });
  EXPECT_TRUE(matches(read, pattern(kSome, 1)));
}

TEST_P(Ordering, AGiftIsNotReusedWhileItsStreamStillReadsIt) {
  Pair pair(GetParam());
  const OnStream scope(Stream::side);
  const Tensor read = read_after_dropping(pair, pair.make(kSome, 1, Handover::give), [&] {
    for (int i = 0; i < 10; ++i) download(pair.make(kSome, 2, Handover::give));
  });
  EXPECT_TRUE(matches(read, pattern(kSome, 1)));
}

TEST(Allocate, MemoryIsNotReusedWhileItsStreamStillReadsIt) {
  Pair pair(Route::self);
  const OnStream scope(Stream::side);
  const Tensor read = read_after_dropping(pair, allocated(pair.agent(), pattern(kSome, 1)), [&] {
    for (int i = 0; i < 10; ++i) allocated(pair.agent(), pattern(kSome, 2));
  });
  EXPECT_TRUE(matches(read, pattern(kSome, 1)));
}

TEST_P(Ordering, AStreamMayBeDestroyedBeforeItsTensorsWhichOutlastItsWork) {
  Pair pair(GetParam());
  const Tensor copy = pair.memory.upload(filled(kSome, 0));
  const OnGpu gpu;
  CUstream stream = nullptr;
  DRIVER(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  std::vector<Tensor> tensors;
  {
    const CudaStreamScope scope(0, stream);
    tensors = {pair.make(kSome, 1), allocated(pair.agent(), pattern(kSome))};
  }
  // Work that is queued after the scope has ended counts too.
  std::promise<void> gate;
  std::future<void> opened = gate.get_future();
  DRIVER(
      cuLaunchHostFunc, stream, [](void* future) { static_cast<std::future<void>*>(future)->wait(); },
      &opened);
  DRIVER(cuMemcpyDtoDAsync, address_of(copy), address_of(tensors[0]), copy.nbytes(), stream);
  DRIVER(cuStreamDestroy, stream);
  tensors.clear();
  auto others = std::async(std::launch::async, [&] {
    for (int i = 0; i < 10; ++i) download(pair.make(kSome, 2));
  });
  others.wait_for(is_stand_in() ? kWaitLimit / 2 : 1s);
  gate.set_value();
  others.get();
  DRIVER(cuCtxSynchronize);
  EXPECT_TRUE(matches(copy, pattern(kSome, 1)));
}

TEST(TwoGpus, TheSendersBlockIsNotReusedUntilTheReceiversStreamHasCopiedFromIt) {
  REQUIRE_TWO_GPUS();
  Pair pair(Route::ipc, {{.receive_cuda_on = Device::cuda(1)}}, {.receive_cuda_on = Device::cuda(0)});
  const Tensor other = pair.memory.upload(pattern(kSome, 2));
  pair.warm_up(other);
  Future<> call = pair.start("echo", pair.memory.upload(pattern(kSome, 1)));
  call.wait();
  const OnStream scope(Stream::side);
  Stall stall;
  const auto result = call.get().as<Tensor>();
  end_after(stall, [&] {
    for (int i = 0; i < 10; ++i) download(pair.echo(other));
  });
  EXPECT_TRUE(matches(result, pattern(kSome, 1)));
}

TEST_P(Ordering, ATensorThatOwnsItsMemoryIsKeptUntilItHasBeenCopied) {
  Pair pair(GetParam());
  const Tensor memory = pair.memory.upload(pattern(kSome));
  pair.warm_up(memory);
  auto owner = std::make_shared<int>();
  const std::weak_ptr<int> alive = owner;
  Stall stall;
  Future<> call = pair.start(
      "download", Tensor(Buffer::adopt(memory.data(), memory.nbytes(), std::move(owner), memory.device()),
                         memory.dtype(), memory.shape()));
  EXPECT_FALSE(call.wait(kBrief));
  EXPECT_FALSE(alive.expired());
  stall.end();
  EXPECT_TRUE(matches(call.get().as<Tensor>(), pattern(kSome)));
  EXPECT_TRUE(eventually([&] { return alive.expired(); }));
}

}  // namespace
}  // namespace tensorcall::test
