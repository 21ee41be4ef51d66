// Peers that leave or die, and forks.

#include <sys/resource.h>
#include <unistd.h>

#include "tests/core/child.h"
#include "tests/cuda/team.h"

namespace tensorcall::test {
namespace {

using Failures = OnRoutes;
RUN_BETWEEN_PROCESSES(Failures);

// More than a socket holds.
constexpr Int kLong = 16 * kChunk;

// One of each kind. The seeds count from 0.
std::vector<Tensor> receive_all_kinds(Agent& agent, int sender) {
  std::vector<Tensor> tensors;
  for (const Handover handover : {Handover::copy, Handover::give, Handover::share})
    tensors.push_back(agent.call<Tensor>(sender, "make", kChunk, tensors.size(), handover));
  return tensors;
}

void expect_intact(const std::vector<Tensor>& tensors) {
  int seed = 0;
  for (const Tensor& tensor : tensors) EXPECT_TRUE(matches(tensor, pattern(kChunk, seed++)));
}

TEST_P(Failures, TensorsOutliveASenderThatHasExitedAndTheirOwnAgent) {
  Pair pair(GetParam(), {.place = Member::Place::new_process});
  const std::vector<Tensor> tensors = receive_all_kinds(pair.agent(), 1);
  pair.team.shutdown();
  expect_intact(tensors);
}

TEST_P(Failures, TensorsOutliveAKilledSenderAndCanBeSentOn) {
  Pair pair(GetParam());
  const std::vector<Tensor> tensors = receive_all_kinds(pair.agent(), 1);
  pair.team.process(1).kill();
  EXPECT_THROW(pair.echo(tensors[0]), PeerLostError);
  expect_intact(tensors);
  expect_intact(pair.agent().call<std::vector<Tensor>>(0, "echo", tensors));
}

TEST(Departure, ASenderDoesNotReuseMemoryThatADepartedPeerStillHolds) {
  Team team({{}, {.place = Member::Place::this_process}});
  const std::vector<Tensor> tensors = receive_all_kinds(team.agent(2), 1);
  team.destroy(2);
  EXPECT_THROW(team.agent().call(1, "forward", pattern(1), 2, "echo"), RemoteError);
  std::vector<Tensor> others;
  for (const Handover handover : {Handover::copy, Handover::give}) {
    for (int i = 0; i < 6; ++i) others.push_back(team.agent().call<Tensor>(1, "make", kChunk, 99, handover));
  }
  expect_intact(tensors);
}

TEST_P(Failures, AReceiverThatDiesMidTransferFailsOnlyItsCalls) {
  Pair pair(GetParam());
  const Tensor source = pair.memory.upload(pattern(kLong));
  pair.call("drop", source);
  pair.team.process(1).stop();
  const std::uint64_t before = pair.stats().sent.wire_bytes;
  std::array calls{pair.start("echo", source), pair.start("echo", source)};
  ASSERT_TRUE(eventually([&] { return pair.stats().sent.wire_bytes > before; }));
  pair.team.process(1).kill();
  for (Future<>& call : calls) EXPECT_THROW(call.get(), PeerLostError);
  EXPECT_TRUE(matches(pair.agent().call<Tensor>(0, "echo", source), pattern(kLong)));
}

TEST_P(Failures, ASenderThatDiesWithItsCopyQueuedBlocksNoStreamHere) {
  Pair pair(GetParam());
  const Tensor earlier = pair.call<Tensor>("answer on", Stream::side, kSome, 1, false);
  Future<> call = pair.agent().call_async(1, "answer on", Stream::side, kSome, 2, true);
  EXPECT_FALSE(call.wait(kBrief));
  pair.team.process(1).kill();
  EXPECT_THROW(call.get(), PeerLostError);
  EXPECT_TRUE(matches(earlier, filled(kSome, 1)));
}

TEST_P(Failures, AMessageThatIsHeldFailsWhenItsPeerDies) {
  Pair pair(GetParam());
  const Tensor source = pair.memory.upload(pattern(kSome));
  pair.warm_up(source);
  Stall stall;
  Future<> call = pair.start("echo", source);
  pair.team.process(1).kill();
  // Unmapping the dead peer's memory may wait for the stream.
  call.wait(1s);
  stall.end();
  EXPECT_THROW(call.get(), PeerLostError);
}

TEST_P(Failures, ACallThatTimesOutMidTransferLeavesTheConnectionSound) {
  Pair pair(GetParam());
  const Tensor source = pair.memory.upload(pattern(kLong));
  pair.call("drop", source);
  pair.team.process(1).stop();
  EXPECT_THROW(pair.agent().with_options({.timeout = kBrief}).call(1, "echo", source), TimeoutError);
  pair.team.process(1).resume();
  write(pattern(kLong, 1), source);
  EXPECT_TRUE(matches(pair.seen(source), pattern(kLong, 1)));
}

TEST(Descriptors, AReceiverThatHasNoneLeftFailsOnlyThatCall) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "UndefinedBehaviorSanitizer needs a pipe to check an object's type";
#endif
  Pair pair(Route::ipc, {.place = Member::Place::new_process});
  const Tensor earlier = pair.make(kSome);
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  // A limit of 0 also fails each `poll`, from which a real driver does not recover.
  const rlimit few{is_stand_in() ? 0 : std::min<rlim_t>(limit.rlim_cur, 1024), limit.rlim_max};
  std::vector<int> taken;
  ::setrlimit(RLIMIT_NOFILE, &few);
  for (int descriptor = 0; (descriptor = ::dup(STDERR_FILENO)) >= 0;) taken.push_back(descriptor);
  EXPECT_FAILS(DeviceError, "ulimit -n", pair.make(kLong));
  std::ranges::for_each(taken, ::close);
  ::setrlimit(RLIMIT_NOFILE, &limit);
  EXPECT_TRUE(matches(pair.make(kLong, 1), pattern(kLong, 1)));
  EXPECT_TRUE(matches(earlier, pattern(kSome)));
}

TEST_P(Failures, AForkedChildDropsTensorsWithoutHarm) {
  Pair pair(GetParam());
  std::vector<Tensor> tensors = receive_all_kinds(pair.agent(), 1);
  tensors.push_back(allocated(pair.agent(), pattern(kChunk, 3)));
  Child child([&](Child&) {
    EXPECT_THROW(pair.echo(tensors[0]), UsageError);
    tensors.clear();
  });
  EXPECT_TRUE(child.wait());
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(matches(pair.make(kChunk, 9, Handover::give), pattern(kChunk, 9)));
  expect_intact(tensors);
}

TEST(Fork, AChildsOwnAgentIsToldThatItCannotUseCuda) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer cannot start a thread in the child of a process that has several";
#endif
  Pair pair(Route::self);
  const Tensor tensor = pair.make(kSome);
  Child child([&](Child&) {
    Cluster own(1, "tcp");
    EXPECT_FAILS(DeviceError, "fork", own[0].allocate({1}, DType::float32, Device::cuda(0)));
    EXPECT_FAILS(DeviceError, "fork", own[0].call(0, "echo", tensor));
    EXPECT_TRUE(matches(own[0].call<Tensor>(0, "echo", pattern(kSome)), pattern(kSome)));
  });
  EXPECT_TRUE(child.wait());
}

}  // namespace
}  // namespace tensorcall::test
