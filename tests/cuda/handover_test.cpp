// `give` and `share` of GPU memory from `allocate`.

#include "tests/cuda/team.h"

namespace tensorcall::test {
namespace {

using Handovers = OnRoutes;
RUN_ON_ROUTES(Handovers, Route::ipc, Route::ipc_beside_tcp, Route::two_agents, Route::self);

// One that shares a block with others, and one that does not.
constexpr std::array<Int, 2> kSizes{10, 3 * kChunk};

// Overwrites whatever memory the agent takes to be free.
void churn(Agent& agent, Int size) {
  std::vector<Tensor> tensors(4);
  for (Tensor& tensor : tensors) tensor = allocated(agent, filled(size, -1));
}

TEST_P(Handovers, AGiftArrivesWritableInEitherDirection) {
  Pair pair(GetParam());
  for (const Int size : kSizes) {
    EXPECT_TRUE(matches(pair.seen(give(allocated(pair.agent(), pattern(size)))), pattern(size)));
    const Tensor gift = pair.make(size, 1, Handover::give);
    EXPECT_TRUE(matches(gift, pattern(size, 1)));
    queue_fill(gift, 7);
    EXPECT_TRUE(matches(gift, filled(size, 7)));
  }
  EXPECT_EQ(pair.sent(CudaPath::given), GetParam() == Route::self ? 4 : 2);
  EXPECT_EQ(pair.received(CudaPath::given), GetParam() == Route::self ? 4 : 2);
}

TEST_P(Handovers, TheReceiverOfAShareSeesLaterWrites) {
  Pair pair(GetParam());
  for (const Int size : kSizes) {
    const Tensor weights = allocated(pair.agent(), pattern(size));
    pair.keep(share(weights));
    EXPECT_TRUE(matches(pair.kept().back(), pattern(size)));
    write(pattern(size, 1), weights);
    EXPECT_TRUE(matches(pair.kept().back(), pattern(size, 1)));
  }
  EXPECT_EQ(pair.sent(CudaPath::shared), 2);
  EXPECT_EQ(pair.call<int>("received", 0, CudaPath::shared), 2);
}

TEST_P(Handovers, ASharedViewStaysInStepWhereverItStarts) {
  Pair pair(GetParam());
  const auto view = [](const Tensor& all) {
    return Tensor(all.buffer().slice(3 * sizeof(float), 6 * sizeof(float)), all.dtype(), {2, 3}, {1, 2});
  };
  const Tensor weights = allocated(pair.agent(), pattern(kSome));
  pair.keep(share(view(weights)));
  write(pattern(kSome, 1), weights);
  EXPECT_TRUE(matches(pair.kept().at(0), view(pattern(kSome, 1))));
}

TEST_P(Handovers, NeitherCopiesAByte) {
  REQUIRE_STAND_IN();
  Pair pair(GetParam());
  Tensor gift = allocated(pair.agent(), pattern(3 * kChunk));
  const Tensor weights = allocated(pair.agent(), pattern(3 * kChunk));
  const auto moved = [&] { return pair.total_count("copied_bytes") + pair.total_count("host_bytes"); };
  const Int before = moved();
  pair.keep(give(std::move(gift)));
  pair.keep(share(weights));
  const Int imports = pair.peer_count("imports");
  for (int i = 0; i < 5; ++i) pair.call("drop", share(weights));
  EXPECT_EQ(moved(), before);
  EXPECT_EQ(pair.peer_count("imports"), imports);
}

TEST_P(Handovers, MemoryIsNotReusedWhileThePeerHoldsIt) {
  Pair pair(GetParam());
  for (const Int size : kSizes) {
    pair.keep(give(allocated(pair.agent(), pattern(size))));
    pair.keep(share(allocated(pair.agent(), pattern(size))));
    churn(pair.agent(), size);
  }
  for (const Tensor& kept : pair.kept()) EXPECT_TRUE(matches(kept, pattern(kept.numel())));
}

TEST_P(Handovers, MemoryThatAPeerStillReadsIsNotGivenAway) {
  Pair pair(GetParam());
  Tensor weights = allocated(pair.agent(), pattern(kSome));
  pair.keep(share(weights));
  EXPECT_TRUE(matches(pair.call<Tensor>("overwrite", give(std::move(weights)), 7), filled(kSome, 7)));
  EXPECT_TRUE(matches(pair.kept().at(0), pattern(kSome)));
}

TEST_P(Handovers, TheUsersMemoryAndGiftsWithAnotherHandleAreCopied) {
  Pair pair(GetParam());
  const Tensor users = pair.memory.upload(pattern(kSome));
  const Tensor held = allocated(pair.agent(), pattern(kSome));
  for (const Tensor& tensor : {give(Tensor(users)), share(users), give(Tensor(held)), held})
    EXPECT_TRUE(matches(pair.call<Tensor>("overwrite", tensor, 7), filled(kSome, 7)));
  EXPECT_TRUE(matches(users, pattern(kSome)));
  EXPECT_TRUE(matches(held, pattern(kSome)));
  EXPECT_EQ(pair.sent(path_of(GetParam())), 4);
}

TEST_P(Handovers, AGiftCanBeGivenBack) {
  Pair pair(GetParam());
  Tensor tensor = allocated(pair.agent(), pattern(kSome));
  for (int i = 0; i < 3; ++i) tensor = pair.call<Tensor>("give back", give(std::move(tensor)));
  churn(pair.agent(), kSome);
  EXPECT_TRUE(matches(tensor, pattern(kSome)));
}

TEST_P(Handovers, WhatWasSharedComesBackAsACopyEvenIfItIsGiven) {
  Pair pair(GetParam());
  const Tensor weights = allocated(pair.agent(), pattern(kSome));
  for (const char* function : {"echo", "give back"}) {
    const auto back = pair.call<Tensor>(function, share(weights));
    EXPECT_TRUE(matches(back, pattern(kSome)));
    queue_fill(back, 7);
    EXPECT_TRUE(matches(weights, pattern(kSome))) << function;
  }
}

// A write would fault the GPU, so this asks the driver instead.
TEST(Share, IsReadOnlyEvenInABlockThatAlsoHoldsAGift) {
  Pair pair(Route::ipc);
  const auto access = [](const Tensor& tensor) {
    const OnGpu gpu;
    const CUmemLocation location{.type = CU_MEM_LOCATION_TYPE_DEVICE};
    unsigned long long flags = 0;
    DRIVER(cuMemGetAccess, &flags, &location, address_of(tensor));
    return flags;
  };
  const Tensor shared = pair.make(10, 0, Handover::share);
  const Tensor gift = pair.make(10, 0, Handover::give);
  EXPECT_EQ(access(shared), CU_MEM_ACCESS_FLAGS_PROT_READ);
  EXPECT_EQ(access(gift), CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  EXPECT_TRUE(shared.buffer().storage()->is_read_only());
  EXPECT_FALSE(gift.buffer().storage()->is_read_only());
}

TEST(Share, AModelInMoreBlocksThanArePassedAtOnceStaysInStep) {
  constexpr int kTensors = 80;
  Pair pair(Route::ipc);
  std::vector<Tensor> heads;
  for (int i = 0; i < kTensors; ++i) {
    const Tensor block = pair.agent().allocate({2 * kChunk}, DType::float32, Device::cuda(0));
    heads.push_back(share(Tensor(block.buffer().slice(0, 4 * sizeof(float)), block.dtype(), {4})));
  }
  pair.call("keep", heads);
  for (int i = 0; i < kTensors; ++i) queue_fill(heads[i], static_cast<float>(i));
  synchronize();
  const std::vector<Tensor> kept = pair.kept();
  for (int i = 0; i < kTensors; ++i) EXPECT_TRUE(matches(kept.at(i), filled(4, static_cast<float>(i)))) << i;
}

TEST(Share, ReachesManyPeersAndIsACopyOnTheHostPath) {
  Team team({{}, {}, {{.cuda_ipc = false}}});
  const Tensor weights = allocated(team.agent(), pattern(kSome));
  const Value shared = list_of(share(weights));
  for (const int rank : {1, 2, 3}) team.agent().call(rank, "keep", shared);
  write(pattern(kSome, 1), weights);
  for (const int rank : {1, 2, 3}) {
    const auto kept = team.agent().call<std::vector<Tensor>>(rank, "keep", Value::list({}));
    EXPECT_TRUE(matches(kept.at(0), pattern(kSome, rank == 3 ? 0 : 1))) << rank;
  }
}

}  // namespace
}  // namespace tensorcall::test
