// On which device a tensor arrives, and receivers that have no GPU or want none.

#include <cstdlib>
#include <sstream>

#include "tests/cuda/team.h"

namespace tensorcall::test {
namespace {

using Devices = OnRoutes;
RUN_BETWEEN_PROCESSES(Devices);

constexpr Member::Place kNew = Member::Place::new_process;

// A peer that sees these of this process's GPUs, in this order.
Member seeing(const std::vector<int>& indices, const Settings& settings = {}) {
  const char* own = std::getenv("CUDA_VISIBLE_DEVICES");
  std::istringstream list(own != nullptr ? own : "0,1");
  std::vector<std::string> names;
  for (std::string name; std::getline(list, name, ',');) names.push_back(name);
  std::string visible;
  for (const int index : indices) visible += (visible.empty() ? "" : ",") + names.at(index);
  return {settings, {{"CUDA_VISIBLE_DEVICES", visible}}};
}

// Between real GPUs that cannot reach each other, tensors go through the host.
CudaPath path_between_gpus(Route route) {
  int reaches = 0;
  DRIVER(cuDeviceCanAccessPeer, &reaches, 1, 0);
  return reaches != 0 ? path_of(route) : CudaPath::host;
}

// Expects a tensor on cuda:`here` to arrive whole on `there`, and to come back to `back`.
void expect_trip(Pair& pair, int here, int there, int back) {
  // A reply goes only to a GPU that this process uses, which must not depend on the tests that ran before.
  pair.memory.upload(pattern(1), back);
  const Tensor source = pair.memory.upload(pattern(kSome, here), here);
  EXPECT_EQ(pair.index_at_peer(source), there) << "from " << here;
  EXPECT_TRUE(matches(pair.seen(source), pattern(kSome, here))) << "from " << here;
  const Tensor returned = pair.echo(source);
  EXPECT_EQ(returned.device(), Device::cuda(back)) << "from " << here;
  EXPECT_TRUE(matches(returned, pattern(kSome, here))) << "from " << here;
}

TEST_P(Devices, ATensorStaysOnItsGpuWhateverThePeerCallsThat) {
  REQUIRE_TWO_GPUS();
  Pair pair(GetParam(), seeing({1, 0}));
  expect_trip(pair, 0, 1, 0);
  expect_trip(pair, 1, 0, 1);
  EXPECT_EQ(pair.sent(path_of(GetParam())), 6);
}

TEST_P(Devices, APeerThatSeesAnotherGpuGetsItThere) {
  REQUIRE_TWO_GPUS();
  Pair pair(GetParam(), seeing({1}));
  expect_trip(pair, 0, 0, 1);
  EXPECT_TRUE(matches(pair.seen(give(allocated(pair.agent(), pattern(kSome)))), pattern(kSome)));
  EXPECT_EQ(pair.sent(CudaPath::given), 0);
}

TEST_P(Devices, AMapOnEitherEndServesBothDirections) {
  REQUIRE_TWO_GPUS();
  {
    Pair pair(GetParam(), {}, {.device_map = {{0, 1}}});
    expect_trip(pair, 0, 1, 0);
    EXPECT_EQ(pair.sent(path_between_gpus(GetParam())), 3);
  }
  Pair pair(GetParam(), {{.device_map = {{1, 0}}}});
  expect_trip(pair, 0, 1, 0);
}

TEST_P(Devices, TheSendersMapWinsOverTheReceivers) {
  REQUIRE_TWO_GPUS();
  Pair pair(GetParam(), {{.device_map = {{0, 0}}}}, {.device_map = {{0, 1}}});
  expect_trip(pair, 0, 1, 0);
}

TEST_P(Devices, TheReceiversOneDeviceWinsOverAMap) {
  REQUIRE_TWO_GPUS();
  Pair pair(GetParam(), {{.receive_cuda_on = Device::cuda(1)}}, {.device_map = {{0, 0}}});
  expect_trip(pair, 0, 1, 1);
}

TEST(PendingTensors, AGiftOrAShareForAnotherGpuIsCopiedThere) {
  REQUIRE_TWO_GPUS();
  for (const Route route : {Route::ipc, Route::two_agents}) {
    Pair pair(route, {{.receive_cuda_on = Device::cuda(1)}});
    const Tensor weights = allocated(pair.agent(), pattern(kSome));
    EXPECT_EQ(pair.index_at_peer(share(weights)), 1);
    EXPECT_TRUE(matches(pair.seen(share(weights)), pattern(kSome)));
    EXPECT_TRUE(matches(pair.seen(give(allocated(pair.agent(), pattern(kSome)))), pattern(kSome)));
    EXPECT_EQ(pair.sent(path_between_gpus(route)), 3);
  }
}

TEST(PendingTensors, GpusThatCannotReachEachOtherStillExchangeTensors) {
  REQUIRE_STAND_IN();
  REQUIRE_TWO_GPUS();
  Pair pair(Route::ipc, {{.receive_cuda_on = Device::cuda(1)}, {{"STAND_IN_CUDA_LACKS", "peer_access"}}});
  expect_trip(pair, 0, 1, 1);
}

TEST_P(Devices, OneMessageMayHoldTensorsOfSeveralGpus) {
  REQUIRE_TWO_GPUS();
  Pair pair(GetParam());
  const std::vector tensors{pair.memory.upload(pattern(kSome, 0), 0),
                            pair.memory.upload(pattern(kSome, 1), 1)};
  const auto back = pair.call<std::vector<Tensor>>("echo", tensors);
  for (const int index : {0, 1}) {
    EXPECT_EQ(back.at(index).device(), Device::cuda(index));
    EXPECT_TRUE(matches(back.at(index), pattern(kSome, index)));
  }
}

TEST(PendingTensors, OnAnotherMachineItIsTheGpuInUseOrElseTheSameIndexOrElseTheFirst) {
  REQUIRE_STAND_IN();
  REQUIRE_TWO_GPUS();
  const auto arrival = [](int from, const std::vector<int>& visible, const std::vector<int>& in_use) {
    Member other = seeing(visible);
    other.variables["STAND_IN_CUDA_MACHINE"] = "elsewhere";
    Pair pair(Route::host, other);
    for (const int index : in_use) pair.call("use gpu", index);
    return pair.index_at_peer(pair.memory.upload(pattern(kSome), from));
  };
  EXPECT_EQ(arrival(0, {0, 1}, {1}), 1);
  EXPECT_EQ(arrival(1, {0, 1}, {0, 1}), 1);
  EXPECT_EQ(arrival(1, {0, 1}, {}), 1);
  EXPECT_EQ(arrival(1, {0}, {}), 0);
}

TEST_P(Devices, APeerThatUsesOneGpuGetsItThereThoughItSeesTheSenders) {
  REQUIRE_TWO_GPUS();
  Pair pair(GetParam(), {.place = kNew});
  pair.call("use gpu", 1);
  EXPECT_EQ(pair.index_at_peer(pair.memory.upload(pattern(kSome), 0)), 1);
  EXPECT_FALSE(pair.call<bool>("has context", 0));
}

// PyTorch copies between GPUs on the source's stream, and with a kernel if it must.
TEST_P(Devices, AGpuWithPeerAccessReachesWhatIsAllocatedOrReceived) {
  REQUIRE_TWO_GPUS();
  if (path_between_gpus(Route::ipc) != CudaPath::ipc) GTEST_SKIP() << "the GPUs cannot reach each other";
  Pair pair(GetParam());
  const Tensor other = pair.memory.upload(pattern(kSome, 1), 1);
  for (const Tensor& tensor : {allocated(pair.agent(), pattern(kSome)), pair.make(kSome)}) {
    synchronize();
    const OnGpu gpu(1);
    DRIVER(cuMemcpyDtoDAsync, address_of(tensor), address_of(other), tensor.nbytes(), nullptr);
    synchronize(1);
    EXPECT_TRUE(matches(tensor, pattern(kSome, 1)));
  }
}

TEST_P(Devices, AGpuThatThePeerLacksFailsThatCallOnly) {
  Pair pair(GetParam(), {}, {.device_map = {{0, 99}}});
  EXPECT_FAILS(DeviceError, "cuda:99", pair.echo(pair.memory.upload(pattern(kSome))));
  EXPECT_TRUE(matches(pair.echo(pattern(kSome)), pattern(kSome)));
}

TEST(PendingTensors, AGpuThatIsNotHereIsRefusedAtOnce) {
  Pair pair(Route::ipc);
  const Tensor source = pair.memory.upload(pattern(kSome));
  EXPECT_FAILS(DeviceError, "cuda:99", pair.agent().allocate({1}, DType::float32, Device::cuda(99)));
  EXPECT_FAILS(DeviceError, "cuda:99",
               pair.start("echo", Tensor::view(Device::cuda(99), source.data(), source.dtype(), {kSome})));
  EXPECT_TRUE(matches(pair.echo(source), pattern(kSome)));
}

TEST(PendingTensors, ABadMapIsRefusedBeforeAnyCall) {
  const auto join_with = [](const std::string& peer, const std::map<int, int>& map) {
    const Port port;
    Options options = options_for(0, 1, port);
    options.device_maps[peer] = map;
    Agent(options).join();
  };
  EXPECT_FAILS(UsageError, "device_maps", join_with("worker0", {{0, 1}, {1, 1}}));
  EXPECT_FAILS(UsageError, "device_maps", join_with("worker0", {{-1, 0}}));
  EXPECT_FAILS(UsageError, "device_maps", join_with("worker0", {{0, -1}}));
  EXPECT_FAILS(UsageError, "nobody", join_with("nobody", {{0, 0}}));
}

TEST_P(Devices, AReceiverWithNoGpuFailsThatCallAndNamesTheRemedy) {
  Pair pair(GetParam(), seeing({}));
  for (const Int size : {Int{0}, kSome, 8 * kChunk})
    EXPECT_FAILS(DeviceError, "receive_cuda_on", pair.echo(pair.memory.upload(pattern(size))));
  pair.agent().send(pair.peer, "keep", list_of(pair.memory.upload(pattern(kSome))));
  EXPECT_TRUE(pair.kept().empty());
  EXPECT_TRUE(eventually([&] { return pair.stats().failed_sends == 1; }));
}

TEST(PendingTensors, ACallerWithNoGpuGetsAnErrorForACudaResult) {
  Team team({seeing({})});
  UserMemory memory;
  team.agent().serve("upload", [&](const Tensor& host) { return memory.upload(host); });
  EXPECT_FAILS(RemoteError, "DeviceError", team.agent().call(1, "forward", pattern(1), 0, "upload"));
  EXPECT_TRUE(matches(team.agent().call<Tensor>(1, "forward", pattern(1), 0, "echo"), pattern(1)));
}

TEST_P(Devices, AReceiverThatAsksForCpuTensorsNeverLoadsTheDriver) {
  Pair pair(GetParam(), {.settings = {.receive_cuda_on = Device::cpu()}, .place = kNew});
  const Tensor transposed(pattern(6).buffer(), DType::float32, {2, 3}, {1, 2});
  for (const Tensor& host : {pattern(0), transposed, pattern(2 * kChunk + 1)}) {
    const Tensor back = pair.echo(pair.memory.upload(host));
    EXPECT_EQ(back.device(), Device::cpu());
    EXPECT_TRUE(matches(back, host));
  }
  EXPECT_EQ(pair.index_at_peer(share(allocated(pair.agent(), pattern(kSome)))), -1);
  EXPECT_EQ(pair.sent(CudaPath::ipc), 0);
  EXPECT_FALSE(pair.call<bool>("is driver loaded"));
}

TEST(PendingTensors, CpuTensorsCanBeHadWithinAProcessToo) {
  const Settings on_cpu{.receive_cuda_on = Device::cpu()};
  for (const Route route : {Route::two_agents, Route::self}) {
    Pair pair(route, {on_cpu}, on_cpu);
    const Tensor back = pair.echo(pair.memory.upload(pattern(kChunk + 1)));
    EXPECT_EQ(back.device(), Device::cpu());
    EXPECT_TRUE(matches(back, pattern(kChunk + 1)));
  }
}

TEST(Contexts, AnAgentThatSeesOnlyCpuTensorsLoadsNoDriverWhileOthersUseCuda) {
  Team team({{}, {.place = kNew}});
  UserMemory memory;
  team.agent().call(1, "echo", memory.upload(pattern(kSome)));
  team.agent().call(2, "echo", pattern(kChunk));
  team.agent().call(1, "forward", pattern(kChunk), 2, "echo");
  EXPECT_TRUE(team.agent().call<bool>(1, "is driver loaded"));
  EXPECT_FALSE(team.agent().call<bool>(2, "is driver loaded"));
}

TEST_P(Devices, AReceiverMakesAContextOnlyWhereTensorsArrive) {
  REQUIRE_TWO_GPUS();
  Pair pair(GetParam(), {.settings = {.receive_cuda_on = Device::cuda(1)}, .place = kNew});
  pair.echo(pair.memory.upload(pattern(kSome), 0));
  EXPECT_TRUE(pair.call<bool>("has context", 1));
  EXPECT_FALSE(pair.call<bool>("has context", 0));
}

}  // namespace
}  // namespace tensorcall::test
