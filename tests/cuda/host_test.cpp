// The path through pinned host memory.

#include "tests/cuda/team.h"
#include "tests/transport/memory_transport.h"

namespace tensorcall::test {
namespace {

using Host = OnRoutes;
RUN_ON_ROUTES(Host, Route::host, Route::host_beside_shm);

constexpr Int kHugeBytes = 64 * kMiB;
constexpr Int kHuge = kHugeBytes / sizeof(float);

TEST_P(Host, CopiesOverlapSendsInBoundedPinnedMemory) {
  REQUIRE_STAND_IN();
  Pair pair(GetParam(), {.place = Member::Place::new_process});
  const Tensor host = pattern(kHuge);
  const Tensor source = pair.memory.upload(host);
  pair.call("drop", pair.memory.upload(pattern(1)));
  const Int downloaded = stand_in_count("host_bytes");
  const std::uint64_t sent = pair.stats().sent.wire_bytes;

  pair.team.process(1).stop();
  Future<> call = pair.start("download", source);
  ASSERT_TRUE(eventually([&] { return pair.stats().sent.wire_bytes > sent + kMiB / 16; }));
  EXPECT_LT(stand_in_count("host_bytes") - downloaded, kHugeBytes);
  pair.team.process(1).resume();

  EXPECT_TRUE(matches(call.get().as<Tensor>(), host));
  EXPECT_LE(stand_in_count("pinned_bytes"), kHugeBytes / 2);
  EXPECT_LE(pair.peer_count("pinned_bytes"), kHugeBytes / 2);
}

TEST_P(Host, LongTensorsCrossInBothDirectionsAtOnce) {
  Pair pair(GetParam());
  constexpr Int kSize = 6 * kChunk + 1;
  in_parallel(3, [&](int seed) {
    const Tensor host = pattern(kSize, seed);
    EXPECT_TRUE(matches(seed == 0 ? pair.make(kSize, seed) : pair.echo(pair.memory.upload(host)), host));
  });
}

TEST_P(Host, CpuTensorsOfAChunksSizeAreNotTakenForChunks) {
  Pair pair(GetParam());
  const Tensor host = pattern(8 * kChunk);
  Future<> call = pair.start("echo", pair.memory.upload(host));
  std::vector<Tensor> between;
  while (between.size() < 8) between.push_back(pair.echo(pattern(kChunk, 1)));
  EXPECT_TRUE(matches(call.get().as<Tensor>(), host));
  for (const Tensor& tensor : between) EXPECT_TRUE(matches(tensor, pattern(kChunk, 1)));
}

TEST_P(Host, ASenderThatDiesMidTransferLeavesNoMemoryBehind) {
  const Int before = is_stand_in() ? stand_in_count("mapped_bytes") : 0;
  {
    // The transfer is slow or long, so that it is sure to be under way.
    Pair pair(GetParam(), {.variables = {{"STAND_IN_CUDA_DELAY_US", "50000"}}});
    Future<> call = pair.start("repeat", is_stand_in() ? 16 : 512);
    ASSERT_TRUE(eventually([&] { return pair.stats().received.wire_bytes > kMiB; }));
    pair.team.process(1).kill();
    EXPECT_THROW(call.get(), PeerLostError);
    const Tensor source = pair.memory.upload(pattern(kSome));
    EXPECT_TRUE(matches(pair.agent().call<Tensor>(0, "echo", source), pattern(kSome)));
  }
  if (is_stand_in()) {
    EXPECT_TRUE(eventually([&] { return stand_in_count("mapped_bytes") <= before; }));
  }
}

// Flips a bit in the next buffer that the called agent receives, each time that it is told to.
class NoisyTransport final : public Transport {
 public:
  std::string name() const override { return sound_.name(); }
  std::unique_ptr<Listener> listen(const Endpoint& where, OnAccept on_accept) override {
    return sound_.listen(where, [this, on_accept](std::unique_ptr<Connection> accepted) {
      on_accept(std::make_unique<Noisy>(std::move(accepted), flips));
    });
  }
  void connect(const Endpoint& where, OnConnect on_connect) override { sound_.connect(where, on_connect); }

  std::atomic<bool> flips{false};

 private:
  struct Noisy final : Connection {
    Noisy(std::unique_ptr<Connection> connection, std::atomic<bool>& flag)
        : sound(std::move(connection)), flips(flag) {}

    bool send(Frame& frame, bool more) override { return sound->send(frame, more); }
    bool flush(std::vector<Frame>& finished) override { return sound->flush(finished); }
    void detach(std::uint64_t ticket) override { sound->detach(ticket); }
    Wakeup arm(const Waker& waker) override { return sound->arm(waker); }
    Traffic traffic() const override { return sound->traffic(); }
    Step receive(Frame& frame, const Intake& intake) override {
      const Step step = sound->receive(frame, intake);
      if (step == Step::frame && !frame.parts.empty() && flips.exchange(false))
        frame.parts[0].buffer.bytes().back() ^= std::byte{1};
      return step;
    }

    const std::unique_ptr<Connection> sound;
    std::atomic<bool>& flips;
  };

  conformance::MemoryTransport sound_;
};

TEST(Checksums, ACorruptChunkOrSmallTensorFailsThatCallOnly) {
  UserMemory memory;
  const auto transport = std::make_shared<NoisyTransport>();
  Cluster cluster(2, transport->name(), [&](Options& options) {
    options.custom_transports = {transport};
    options.checksums = true;
  });
  for (const Tensor& host : {pattern(2 * kChunk + 1), pattern(5)}) {
    const Tensor source = memory.upload(host);
    EXPECT_TRUE(matches(cluster[0].call<Tensor>(1, "echo", source), host));
    transport->flips = true;
    EXPECT_FAILS(SerializationError, "checksum", cluster[0].call(1, "echo", source));
    EXPECT_TRUE(matches(cluster[0].call<Tensor>(1, "echo", source), host));
  }
  EXPECT_EQ(cluster[0].stats(1).sent.cuda_tensors(CudaPath::host), 6);
}

}  // namespace
}  // namespace tensorcall::test
