// Which path a tensor takes, how that is reported, and what it costs.

#include "tests/cuda/team.h"

namespace tensorcall::test {
namespace {

using testing::Contains;
using testing::HasSubstr;
using testing::Key;
using testing::Not;

using Paths = OnRoutes;
RUN_ON_ROUTES(Paths, Route::ipc, Route::ipc_beside_tcp, Route::host, Route::host_beside_shm,
              Route::two_agents, Route::self);

// Tensors that went each way by `path`, and by no other.
void expect_only(Pair& pair, CudaPath path, std::uint64_t count) {
  decltype(PeerStats::Direction::cuda_tensors_by_path) expected{};
  expected.at(static_cast<std::size_t>(path)) = count;
  EXPECT_EQ(pair.stats().sent.cuda_tensors_by_path, expected);
  EXPECT_EQ(pair.stats().received.cuda_tensors_by_path, expected);
}

TEST_P(Paths, EachTensorIsCountedOnItsPath) {
  Pair pair(GetParam());
  const std::vector tensors{pair.memory.upload(pattern(kChunk)), pattern(5), pair.memory.upload(pattern(5))};
  EXPECT_TRUE(matches(pair.call<std::vector<Tensor>>("echo", tensors).at(0), pattern(kChunk)));
  const CudaPath path = path_of(GetParam());
  expect_only(pair, path, GetParam() == Route::self ? 4 : 2);
  if (path == CudaPath::host) {
    EXPECT_THAT(pair.stats().refusals["cuda_ipc"], HasSubstr("transports"));
    EXPECT_GT(pair.stats().sent.wire_bytes, kMiB);
  } else {
    EXPECT_THAT(pair.stats().refusals, Not(Contains(Key("cuda_ipc"))));
    EXPECT_LT(pair.stats().sent.wire_bytes, kMiB / 100);
  }
}

TEST_P(Paths, ATransferIsOneDeviceCopyAndTouchesTheHostOnlyOnTheHostPath) {
  REQUIRE_STAND_IN();
  Pair pair(GetParam());
  const Tensor source = pair.memory.upload(pattern(3 * kChunk));
  const Int copied = pair.total_count("copied_bytes");
  const Int through_host = pair.total_count("host_bytes");
  const Int pageable = pair.total_count("pageable_bytes");
  pair.call("drop", source);
  const Int expected = path_of(GetParam()) == CudaPath::host ? 6 * kMiB : 0;
  EXPECT_TRUE(eventually([&] { return pair.total_count("host_bytes") >= through_host + expected; }));
  EXPECT_EQ(pair.total_count("host_bytes") - through_host, expected);
  EXPECT_EQ(pair.total_count("copied_bytes") - copied, 3 * kMiB);
  EXPECT_EQ(pair.total_count("pageable_bytes"), pageable);
}

TEST_P(Paths, NothingWaitsForADeviceOrAStream) {
  REQUIRE_STAND_IN();
  Pair pair(GetParam());
  const Tensor source = pair.memory.upload(pattern(kChunk + 1));
  pair.warm_up(source);
  const Int device_syncs = pair.total_count("device_syncs");
  const Int stream_syncs = pair.total_count("stream_syncs");
  for (int i = 0; i < 20; ++i) pair.echo(source);
  EXPECT_EQ(pair.total_count("device_syncs"), device_syncs);
  EXPECT_EQ(pair.total_count("stream_syncs"), stream_syncs);
}

TEST_P(Paths, TheCallersContextStaysCurrent) {
  Pair pair(GetParam());
  const Tensor source = pair.memory.upload(pattern(kSome));
  const auto current = [] {
    CUcontext context = nullptr;
    DRIVER(cuCtxGetCurrent, &context);
    return context;
  };
  pair.echo(source);
  EXPECT_EQ(current(), nullptr);
  const OnGpu last(gpu_count() - 1);
  CUcontext before = current();
  EXPECT_TRUE(matches(pair.echo(source), pattern(kSome)));
  EXPECT_EQ(current(), before);
}

TEST(Ipc, APooledBlockIsMappedOnceWhateverMemoryTheTensorsComeFrom) {
  REQUIRE_STAND_IN();
  Pair pair(Route::ipc);
  const Int exports = stand_in_count("exports");
  const Int imports = pair.peer_count("imports");
  std::vector<Tensor> sources;
  for (int seed = 0; seed < 20; ++seed) {
    const Tensor host = pattern(3 * kChunk, seed);
    sources.push_back(seed % 2 == 0 ? pair.memory.upload(host) : allocated(pair.agent(), host));
    EXPECT_TRUE(matches(pair.seen(sources.back()), host));
  }
  // The next call may start before the last one's block has come back.
  EXPECT_THAT(stand_in_count("exports") - exports, testing::AllOf(testing::Ge(1), testing::Le(4)));
  EXPECT_EQ(pair.peer_count("imports") - imports, stand_in_count("exports") - exports);
}

TEST(Ipc, EitherEndCanRuleItOut) {
  for (const bool here : {true, false}) {
    Pair pair(Route::ipc, {{.cuda_ipc = here}}, {.cuda_ipc = !here});
    EXPECT_TRUE(matches(pair.echo(pair.memory.upload(pattern(kSome))), pattern(kSome)));
    expect_only(pair, CudaPath::host, 1);
    EXPECT_THAT(pair.stats().refusals["cuda_ipc"], HasSubstr("transports"));
  }
}

TEST(Ipc, NoRefusalIsReportedBeforeACudaTensorIsSent) {
  Pair pair(Route::host);
  pair.echo(pattern(kSome));
  EXPECT_THAT(pair.stats().refusals, Not(Contains(Key("cuda_ipc"))));
}

TEST(Ipc, ThePathIsChosenForEachPeerAsATensorIsPassedOn) {
  Team team({{}, {{.cuda_ipc = false}}});
  UserMemory memory;
  const Tensor source = memory.upload(pattern(kSome));
  EXPECT_TRUE(matches(team.agent().call<Tensor>(1, "forward", source, 2, "echo"), pattern(kSome)));
  EXPECT_EQ(team.agent().call<int>(1, "received", 0, CudaPath::ipc), 1);
  EXPECT_EQ(team.agent().call<int>(2, "received", 1, CudaPath::host), 1);
}

TEST(Ipc, APeerThatCannotCreateExportableMemorySendsThroughTheHost) {
  REQUIRE_STAND_IN();
  Pair pair(Route::ipc, {.variables = {{"STAND_IN_CUDA_LACKS", "create"}}});
  EXPECT_TRUE(matches(pair.echo(pair.memory.upload(pattern(kSome))), pattern(kSome)));
  EXPECT_TRUE(matches(pair.make(kSome, 1, Handover::give), pattern(kSome, 1)));
  EXPECT_EQ(pair.sent(CudaPath::ipc), 1);
  EXPECT_EQ(pair.received(CudaPath::host), 2);
}

using Refusals = testing::TestWithParam<Variables>;
INSTANTIATE_TEST_SUITE_P(, Refusals,
                         testing::Values(Variables{{"STAND_IN_CUDA_LACKS", "vmm"}},
                                         Variables{{"STAND_IN_CUDA_LACKS", "descriptors"}},
                                         Variables{{"STAND_IN_CUDA_LACKS", "import"}},
                                         Variables{{"STAND_IN_CUDA_LACKS", "set_access"}},
                                         Variables{{"STAND_IN_CUDA_MACHINE", "elsewhere"}}),
                         [](const auto& each) { return each.param.begin()->second; });

TEST_P(Refusals, APeerThatCannotMapGetsEveryTensorThroughTheHost) {
  REQUIRE_STAND_IN();
  Pair pair(Route::ipc, {.variables = GetParam()});
  const Tensor host = pattern(kChunk + 1);
  const Tensor weights = allocated(pair.agent(), host);
  EXPECT_TRUE(matches(pair.seen(pair.memory.upload(host)), host));
  EXPECT_TRUE(matches(pair.seen(give(allocated(pair.agent(), host))), host));
  EXPECT_TRUE(matches(pair.seen(share(weights)), host));
  EXPECT_EQ(pair.sent(CudaPath::host), 3);
  EXPECT_EQ(pair.call<int>("received", 0, CudaPath::host), 3);
  EXPECT_NE(pair.stats().refusals["cuda_ipc"], "");
}

TEST_P(Refusals, SuchAPeerCanStillAllocateGiveAndShare) {
  REQUIRE_STAND_IN();
  Pair pair(Route::ipc, {.variables = GetParam()});
  for (const Handover handover : {Handover::give, Handover::share, Handover::copy}) {
    const Tensor made = pair.make(kSome, 3, handover);
    EXPECT_EQ(made.device(), Device::cuda(0));
    EXPECT_TRUE(matches(made, pattern(kSome, 3)));
  }
}

}  // namespace
}  // namespace tensorcall::test
