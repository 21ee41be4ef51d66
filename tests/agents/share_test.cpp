// `share` of CPU tensors: the receiver reads the sender's own memory.

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>

#include "tests/agents/support.h"
#include "tests/core/child.h"

namespace tensorcall::test {
namespace {

constexpr Int kSharedSize = 1 << 18;

Tensor make_shareable(Agent& agent, int seed, Int size = kSharedSize) {
  Tensor tensor = agent.allocate({size}, DType::float32);
  fill(tensor, seed);
  return tensor;
}

// A copy of what a rank was sent as its only note.
Tensor noted(Agent& agent, int rank) { return agent.call<std::vector<Tensor>>(rank, "note", Value()).at(0); }

// Makes whatever slabs are idle change their bytes.
void churn(Agent& agent) {
  std::vector<Tensor> tensors(4);
  for (Tensor& tensor : tensors) tensor = make_shareable(agent, 99);
}

TEST(Share, ManyPeersSeeLaterWritesWithoutACopy) {
  Job job(3, "shm");
  const Tensor weights = make_shareable(job.agent, 0);
  const Tensor shared = share(weights);
  job.agent.call(1, "note", shared);
  job.agent.send(2, "note", shared);
  fill(weights, 1);
  for (const int rank : {1, 2}) {
    for (int i = 0; i < 10; ++i) job.agent.call(rank, "pick", shared, std::vector<Int>{0});
    EXPECT_LT(job.agent.stats(rank).sent.wire_bytes, weights.nbytes() / 100);
    EXPECT_TRUE(has_pattern(noted(job.agent, rank), kSharedSize, 1));
  }
}

TEST(Share, AReceiverCanShareOn) {
  Job job(3, "shm");
  const Tensor weights = make_shareable(job.agent, 0);
  job.agent.call(1, "share on", share(weights), 2);
  fill(weights, 1);
  EXPECT_TRUE(has_pattern(noted(job.agent, 2), kSharedSize, 1));
}

TEST(Share, AViewStaysInStepWhateverItsSizeAndAlignment) {
  Job job(2, "shm");
  const Tensor flat = make_shareable(job.agent, 0);
  const Tensor view(flat.buffer().slice(3 * sizeof(float), 6 * sizeof(float)), DType::float32, {2, 3},
                    {1, 2});
  const auto back = job.agent.call<Tensor>(1, "share", share(view));
  fill(flat, 10);
  EXPECT_EQ(back.data<float>()[0], 13);
  EXPECT_TRUE(Value(back) == Value(view));
}

TEST(Share, ThousandsOfSmallTensorsStayInStep) {
  Job job(2, "shm");
  std::vector<Tensor> shared;
  for (Int size = 0; size < 2000; ++size) shared.push_back(share(make_shareable(job.agent, 0, size)));
  job.agent.call(1, "note", shared);
  for (const Tensor& tensor : shared) fill(tensor, 1);
  EXPECT_TRUE(job.agent.call(1, "note", Value()).items()[0] == Value::from(shared));
}

TEST(Share, AWriteByTheReceiverFaults) {
  Job job(2, "shm");
  const Tensor weights = make_shareable(job.agent, 0);
  const auto back = job.agent.call<Tensor>(1, "share", share(weights));
  EXPECT_TRUE(back.buffer().storage()->is_read_only());
  // The kernel reports the fault that a store would meet.
  for (float* element : {back.data<float>(), back.data<float>() + kSharedSize - 1}) {
    EXPECT_EQ(::getentropy(element, sizeof *element), -1);
    EXPECT_EQ(errno, EFAULT);
  }
  EXPECT_TRUE(has_pattern(weights, kSharedSize));
}

TEST(Share, WhatTheReceiverSendsOrGivesOnIsACopy) {
  Job job(2, "shm");
  const Tensor weights = make_shareable(job.agent, 0);
  for (const char* function : {"echo", "give"}) {
    fill(job.agent.call<Tensor>(1, function, share(weights)), 1);
    EXPECT_TRUE(has_pattern(weights, kSharedSize)) << function;
  }
}

TEST(Share, MemoryIsNeitherReusedNorGivenWhileAPeerHoldsIt) {
  Job job(3, "shm");
  Tensor weights = make_shareable(job.agent, 0);
  job.agent.call(1, "note", share(weights));
  weights = job.agent.call<Tensor>(2, "increment", give(std::move(weights)));
  EXPECT_EQ(weights.data<float>()[0], 1);
  weights = {};
  churn(job.agent);
  EXPECT_TRUE(has_pattern(noted(job.agent, 1), kSharedSize));
}

TEST(Share, MemoryCanBeGivenAndReusedOnceThePeerHasLetGo) {
  Job job(2, "shm");
  Tensor weights = make_shareable(job.agent, 0);
  const void* address = weights.data();
  job.agent.call(1, "pick", share(weights), std::vector<Int>{0});
  // A call that has waited for its connection is let go of by a worker, which may be after its reply has
  // come.
  const auto* storage = weights.buffer().storage();
  ASSERT_TRUE(eventually([&] { return storage->unique() && storage->can_be_given(); }));
  EXPECT_EQ(job.agent.call<Tensor>(1, "increment", give(std::move(weights))).data<float>()[0], 1);
  EXPECT_LT(job.agent.stats(1).sent.wire_bytes, kSharedSize / 100);
  EXPECT_TRUE(eventually([&] { return make_shareable(job.agent, 0).data() == address; }));
}

TEST(Share, OutlivesAKilledSender) {
  Job job(2, "shm");
  const auto weights = job.agent.call<Tensor>(1, "share new", pattern(kSharedSize));
  ASSERT_TRUE(weights.buffer().storage()->is_read_only());
  job.process(1).kill();
  job.shutdown();
  EXPECT_TRUE(has_pattern(weights, kSharedSize));
}

TEST(Share, AForkNeitherEndsItNorLetsAChildWriteThrough) {
  Job job(2, "shm");
  const Tensor weights = make_shareable(job.agent, 0);
  Tensor back = job.agent.call<Tensor>(1, "share", share(weights));
  Child child([&](Child&) {
    EXPECT_TRUE(has_pattern(back, kSharedSize));
    fill(weights, 7);
    back = {};
  });
  EXPECT_TRUE(child.wait());
  EXPECT_TRUE(has_pattern(back, kSharedSize));
  job.agent.call(1, "note", share(weights));
  fill(weights, 1);
  EXPECT_TRUE(has_pattern(back, kSharedSize, 1));
  EXPECT_TRUE(has_pattern(noted(job.agent, 1), kSharedSize, 1));
}

TEST(Share, HundredsOfSlabsReachAPeerThatIsNotReading) {
  constexpr int kTensors = 500;
  constexpr Int kEach = 4096;
  if (rlimit limit{}; ::getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur / 4 < kTensors)
    GTEST_SKIP() << "ulimit -n allows too few slabs";
  Job job(2, "shm");
  job.agent.call(1, "echo", 0);
  std::vector<Tensor> shared(kTensors);
  for (Tensor& tensor : shared) tensor = share(make_shareable(job.agent, 0, kEach));
  job.process(1).stop();
  Future<> call = job.agent.call_async(1, "note", shared);
  job.process(1).resume();
  call.get();
  for (const Tensor& tensor : shared) fill(tensor, 1);
  const auto seen = job.agent.call<std::vector<std::vector<Tensor>>>(1, "note", Value()).at(0);
  EXPECT_EQ(std::ranges::count_if(seen, [](const Tensor& each) { return has_pattern(each, kEach, 1); }),
            kTensors);
}

TEST(Share, ToOneselfIsTheSameMemory) {
  Cluster cluster(1, "tcp");
  cluster[0].serve("address", [](const Tensor& tensor) { return reinterpret_cast<Int>(tensor.data()); });
  const Tensor weights = make_shareable(cluster[0], 0);
  EXPECT_EQ(cluster[0].call<Int>(0, "address", share(weights)), reinterpret_cast<Int>(weights.data()));
  EXPECT_NE(cluster[0].call<Tensor>(0, "echo", share(weights)).data(), weights.data());
}

TEST(Share, IsAWritableCopyWhereMemoryCannotBeMapped) {
  for (const std::string transport : {"shm", "tcp"}) {
    Job job(2, transport);
    const Tensor weights = transport == "shm" ? pattern(kSharedSize) : make_shareable(job.agent, 0);
    EXPECT_EQ(job.agent.call<Tensor>(1, "increment", share(weights)).data<float>()[0], 1);
    EXPECT_TRUE(has_pattern(weights, kSharedSize)) << transport;
  }
}

}  // namespace
}  // namespace tensorcall::test
