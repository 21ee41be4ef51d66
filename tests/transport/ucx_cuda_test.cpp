// When CUDA tensors go straight through UCX, and what happens when that stops. It runs on the stand-in
// driver, and on ucx_with_cuda.cpp.
#include <dlfcn.h>

#include "tests/cuda/gpu.h"
#include "tests/transport/ucx_with_cuda.h"

namespace tensorcall::test {
namespace {

constexpr Int kMebibyte = 1 << 20;
// In floats. The first is copied on the GPU before it leaves. A blocking call's second is read in place.
constexpr Int kStaged = 2 * kMebibyte / 4;
constexpr Int kInPlace = 20 * kMebibyte / 4;

class UcxWithGpu : public testing::Test {
 protected:
  void SetUp() override {
    const char* path = std::getenv("TENSORCALL_UCX_LIBRARY");
    ASSERT_NE(path, nullptr) << "run this through CTest";
    // An agent loads it first, with the settings that UCX must start with.
    static const bool kIsLoaded = (Cluster(1, "ucx"), true);
    ASSERT_TRUE(kIsLoaded);
    ucx = static_cast<UcxWithCuda*>(::dlsym(::dlopen(path, RTLD_NOW | RTLD_NOLOAD), "ucx_with_cuda"));
    ASSERT_NE(ucx, nullptr);
    ucx->minor_version = 19;
    ucx->workers_with_cuda = 1000;
    ucx->fails_to_send = ucx->fails_to_receive = ucx->stalls = false;
    ucx->sent = ucx->received = 0;
  }

  void connect(bool checksums = false) {
    group.reset();
    group.emplace(2, "ucx", [&](Options& options) {
      options.transports = {"ucx"};
      options.checksums = checksums;
    });
    (*group)[1].serve("check",
                      [](const Tensor& tensor, Int size) { return bool(matches(tensor, pattern(size))); });
    caller().call(1, "echo", 0);
    ASSERT_TRUE(
        eventually([&] { return !caller().stats(1).lanes.empty() && !(*group)[1].stats(0).lanes.empty(); }));
  }

  Agent& caller() { return (*group)[0]; }
  bool has_cuda_lane() { return std::ranges::count(caller().stats(1).lanes, "cuda") != 0; }
  bool arrives(Int size) { return caller().call<bool>(1, "check", memory.upload(pattern(size)), size); }
  // The first message's chunks may come before the receiver's pool has grown.
  bool arrives_in_place(Int size) {
    return eventually([&] {
      ucx->sent = ucx->received = 0;
      EXPECT_TRUE(arrives(size));
      return ucx->sent == size * 4 && ucx->received == size * 4;
    });
  }

  UcxWithCuda* ucx = nullptr;
  UserMemory memory;
  std::optional<Cluster> group;
};

TEST_F(UcxWithGpu, LargeTensorsGoFromGpuToGpuAndSmallOnesBetweenThemThroughTheHost) {
  connect();
  EXPECT_TRUE(has_cuda_lane());
  EXPECT_TRUE(arrives_in_place(kStaged));
  EXPECT_TRUE(arrives_in_place(kInPlace));
  const std::vector<Int> sizes = {3, kInPlace + 1, 0, 1000, kStaged, 5};
  std::vector<Tensor> tensors;
  tensors.reserve(sizes.size());
  for (const Int size : sizes) tensors.push_back(memory.upload(pattern(size, 1)));
  const auto echoed = caller().call<std::vector<Tensor>>(1, "echo", tensors);
  for (std::size_t i = 0; i != sizes.size(); ++i) EXPECT_TRUE(matches(echoed.at(i), pattern(sizes[i], 1)));
}

TEST_F(UcxWithGpu, UcxGetsNoGpuMemoryUnlessBothEndsTakeItAndNoChecksumIsWanted) {
  const auto expect_host = [&](unsigned minor_version, int workers_with_cuda, bool checksums) {
    ucx->minor_version = minor_version;
    ucx->workers_with_cuda = workers_with_cuda;
    connect(checksums);
    EXPECT_EQ(has_cuda_lane(), checksums);
    EXPECT_TRUE(arrives(kStaged) && arrives(kStaged));
    EXPECT_EQ(ucx->sent + ucx->received, 0);
  };
  expect_host(19, 0, false);
  expect_host(19, 1, false);
  expect_host(18, 1000, false);
  expect_host(19, 1000, true);
}

TEST_F(UcxWithGpu, ACallSurvivesAUcxThatFailsWithGpuMemory) {
  for (std::atomic<bool>* fails : {&ucx->fails_to_send, &ucx->fails_to_receive}) {
    connect();
    ASSERT_TRUE(arrives_in_place(kInPlace));
    *fails = true;
    EXPECT_TRUE(eventually([&] {
      EXPECT_TRUE(arrives(kInPlace));
      return !has_cuda_lane();
    }));
    *fails = false;
  }
}

// The workers are renewed, so what was not acknowledged is sent again.
TEST_F(UcxWithGpu, ACallThatTimesOutGivesItsMemoryBackAndHarmsNoOther) {
  connect();
  ASSERT_TRUE(arrives_in_place(kInPlace));
  std::optional<UserMemory> doomed(std::in_place);
  const Tensor source = doomed->upload(pattern(kInPlace));
  auto other = caller().call_async<bool>(1, "check", memory.upload(pattern(kStaged)), kStaged);
  ucx->stalls = true;
  EXPECT_THROW(caller().with_options({.timeout = 300ms}).call(1, "check", source, kInPlace), TimeoutError);
  // The stand-in driver ends the process if this is read from here on.
  doomed.reset();
  ucx->stalls = false;
  EXPECT_TRUE(arrives_in_place(kInPlace));
  EXPECT_TRUE(other.get());
}

}  // namespace
}  // namespace tensorcall::test
