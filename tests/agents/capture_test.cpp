// A message holds what its tensors held when it was made, and only what others can reach is copied for that.
#include <random>
#include <thread>

#include "tests/agents/support.h"

namespace tensorcall::test {
namespace {

using Capture = OnEachTransport;
RUN_ON_EACH_TRANSPORT(Capture);

constexpr std::uint64_t kLargeBytes = kLarge * sizeof(float);

// Until the gate opens, every call of "block" from rank 0 to rank 1 waits in the backlog.
class Stalled {
 public:
  explicit Stalled(const std::string& transport, std::uint64_t backlog_bytes = Options().backlog_bytes)
      : cluster(2, transport, [&](Options& options) {
          options.credit_bytes = 1 << 20;
          options.backlog_bytes = backlog_bytes;
        }) {
    cluster[1].serve("block", [this](Value value) {
      gate.pass();
      return value;
    });
    for (int i = 0; i < 2; ++i)
      cluster[0].call_async(1, "block", Tensor::view(filler_.data(), {filler_.size()}));
    EXPECT_TRUE(gate.await_arrivals(1));
  }
  Stalled(const Stalled&) = delete;
  Stalled& operator=(const Stalled&) = delete;
  ~Stalled() { gate.open(); }

  Gate gate;
  Cluster cluster;

 private:
  const std::vector<float> filler_ = std::vector<float>(1 << 18);
};

// Around the sizes at which a message takes another path.
Int random_size(std::mt19937& random) {
  constexpr std::array<Int, 9> kBytes = {8,         256,     2 << 10,    16 << 10, 64 << 10,
                                         256 << 10, 1 << 20, 1088 << 10, 6 << 20};
  return std::max<Int>(1, kBytes[random() % kBytes.size()] / 4 + static_cast<Int>(random() % 65) - 32);
}

TEST_P(Capture, EveryKindOfCallSendsTheValuesThatItWasMadeWith) {
  Cluster cluster(2, GetParam(), [](Options& options) { options.credit_bytes = 4 << 20; });
  std::atomic<int> wrong{0};
  cluster[1].serve("check", [&](const std::vector<Tensor>& tensors, int seed) {
    for (const Tensor& tensor : tensors) wrong += has_pattern(tensor, tensor.numel(), seed) ? 0 : 1;
  });
  std::mt19937 random(1);
  std::vector<Reference> references;
  for (int seed = 0; seed < 200; ++seed) {
    std::vector<Tensor> tensors(1 + random() % 3);
    for (Tensor& tensor : tensors) tensor = pattern(random_size(random), seed);
    const Caller caller = seed % 5 == 0 ? cluster[0].with_options({.retry = Retry()}) : cluster[0];
    if (seed % 3 == 0) caller.call_async(1, "check", tensors, seed);
    if (seed % 3 == 1) caller.send(1, "check", tensors, seed);
    if (seed % 3 == 2) references.push_back(caller.remote(1, "check", tensors, seed));
    for (const Tensor& tensor : tensors) fill(tensor, -1);
  }
  cluster.shutdown();
  EXPECT_EQ(cluster[1].stats().functions["check"].served.calls, 200);
  EXPECT_EQ(wrong, 0);
}

TEST_P(Capture, OnlyWhatTheCallerCanStillReachIsCopied) {
  Stalled stalled(GetParam());
  Agent& agent = stalled.cluster[0];
  const Tensor kept = pattern(kLarge);
  const std::uint64_t before = agent.stats().held_bytes;
  std::vector<Future<>> futures;
  futures.push_back(agent.call_async(1, "block", pattern(kLarge)));
  futures.push_back(agent.call_async(1, "block", Tensor::from(std::vector<float>(kLarge), {kLarge})));
  futures.push_back(agent.call_async(1, "block", Tensor::view(kept.data<float>(), {kLarge})));
  EXPECT_EQ(agent.stats().held_bytes, before);

  const Tensor changed = pattern(kLarge, 1);
  std::vector both = {pattern(kLarge), changed};
  auto mixed = agent.call_async<std::vector<Tensor>>(1, "block", std::move(both));
  EXPECT_EQ(agent.stats().held_bytes, before + kLargeBytes);
  fill(changed, 2);
  stalled.gate.open();
  EXPECT_TRUE(has_pattern(mixed.get().at(1), kLarge, 1));
  for (Future<>& future : futures) future.get();
}

TEST_P(Capture, CopiesAreBoundedByTheBacklogAndGoWithTheirCall) {
  Stalled stalled(GetParam(), 3 * kLargeBytes);
  Agent& agent = stalled.cluster[0];
  const Tensor weights = pattern(kLarge);
  const std::uint64_t before = agent.stats().held_bytes;
  std::vector<Future<>> futures(10);
  for (Future<>& future : futures) future = agent.call_async(1, "block", weights);
  EXPECT_EQ(agent.stats().held_bytes, before + 2 * kLargeBytes);
  EXPECT_NOT_RUN(OverloadedError, "backlog_bytes", futures.back().get());
  EXPECT_TRUE(futures[0].cancel() && futures[1].cancel());
  EXPECT_EQ(agent.stats().held_bytes, before);
}

// The reader is frozen, so the reply is still under way when the weights change.
TEST_P(Capture, AResultThatOthersCanReachIsCopiedAsItsHandlerReturns) {
  Job job(2, GetParam());
  Tensor weights = pattern(kLarge, 1);
  job.agent.serve("weights", [&] {
    job.process(1).stop();
    return weights;
  });
  auto relayed = job.agent.call_async<Tensor>(1, "forward", job.agent.name(), "weights");
  ASSERT_TRUE(eventually([&] { return job.agent.stats(1).served.sent.payload_bytes >= kLargeBytes; }));
  fill(weights, 2);
  job.process(1).resume();
  EXPECT_TRUE(has_pattern(relayed.get(), kLarge, 1));
}

TEST_P(Capture, AFetchGetsOneVersionBesideTwoSerialFunctions) {
  Cluster cluster(2, GetParam());
  for (const char* name : {"left", "right"}) {
    cluster[1].serve(name,
                     [half = name[0] == 'l' ? 0 : 1](const std::vector<Tensor>& halves, int seed) {
                       fill(halves.at(half), seed);
                     },
                     {.serial = true});
  }
  constexpr Int kSize = 1 << 18;
  const Reference weights = cluster[0].remote(1, "echo", std::vector{pattern(kSize), pattern(kSize)});
  std::atomic<bool> done{false};
  in_parallel(3, [&](int role) {
    for (int seed = 0; role != 0 && !done; ++seed)
      cluster[0].call(weights, role == 1 ? "left" : "right", seed % 2);
    for (int i = 0; role == 0 && i < 100; ++i) {
      for (const Tensor& half : cluster[0].fetch<std::vector<Tensor>>(weights))
        EXPECT_TRUE(has_pattern(half, kSize, 0) || has_pattern(half, kSize, 1));
    }
    done = true;
  });
}

TEST_P(Capture, AWaitingFetchDoesNotKeepOneSerialFunctionFromCallingAnother) {
  Gate gate;
  Cluster cluster(2, GetParam());
  const Reference weights = cluster[0].remote(1, "echo", pattern(4, 0));
  cluster[1].serve("inner", [](const Tensor& value) { fill(value, 1); }, {.serial = true});
  cluster[1].serve("outer",
                   [&](const Tensor&) {
                     gate.pass();
                     cluster[0].call(weights, "inner");
                   },
                   {.serial = true});
  auto outer = cluster[0].call_async(weights, "outer");
  ASSERT_TRUE(gate.await_arrivals(1));
  auto fetched = cluster[0].fetch_async<Tensor>(weights);
  EXPECT_FALSE(fetched.wait(kBrief));
  gate.open();
  outer.get();
  EXPECT_TRUE(has_pattern(fetched.get(), 4, 1));
}

}  // namespace
}  // namespace tensorcall::test
