// Large buffers over shared memory: the arenas that they are copied into, and the slabs of gifts.
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <sstream>

#include "core/memory/idle_budget.h"
#include "tests/core/child.h"
#include "tests/core/resident_bytes.h"
#include "tests/transport/conformance.h"
#include "transport/shm/shm_transport.h"

namespace tensorcall::transport {
namespace {

using conformance::arrived;
using conformance::frame_of;
using conformance::kKiB;
using conformance::kMiB;
using conformance::noise;
using conformance::Pair;
using test::Child;
using test::resident_bytes;

constexpr std::size_t kTensor = 256 * kKiB;
// More than it takes for anything unused to be forgotten.
constexpr int kManyTrims = 20;

const Slab* slab_of(const Frame& frame, std::size_t part = 0) {
  const auto* hold = dynamic_cast<SlabHold*>(frame.parts[part].buffer.storage());
  return hold != nullptr ? hold->slab().get() : nullptr;
}

std::byte* data_of(const Frame& frame) { return frame.parts[0].buffer.data(); }

int arena_mappings() {
  std::ifstream maps("/proc/self/maps");
  int count = 0;
  for (std::string line; std::getline(maps, line);)
    count += line.find("tensorcall-arena") != line.npos ? 1 : 0;
  return count;
}

class Connected : public testing::Test {
 protected:
  static Frame pass(const Pair& over, const Frame& frame) {
    std::vector<Frame> received = over.transfer({frame});
    EXPECT_TRUE(arrived({frame}, received));
    return std::move(received.at(0));
  }
  Frame pass_tensor() const { return pass(pair, frame_of(8, {kTensor})); }

  Frame gift() {
    const Buffer buffer = first.allocate(kTensor).value();
    std::memcpy(buffer.data(), noise(kTensor).data(), kTensor);
    buffer.storage()->offer();
    return {.parts = {{buffer}}};
  }

  void let_time_pass() {
    for (int i = 0; i < kManyTrims; ++i) {
      first.trim();
      pair.a->connection->trim();
      pair.b->connection->trim();
    }
    pair.b->connection->on_ready();
    pair.b->step();
  }

  // Whether a child's view and this process's stay apart, in both directions.
  static void expect_private_after_fork(const Frame& frame) {
    const std::byte before = *data_of(frame);
    Child child([&](Child& self) {
      self.await();
      EXPECT_EQ(*data_of(frame), before);
      *data_of(frame) = before;
    });
    *data_of(frame) = ~before;
    child.signal();
    EXPECT_TRUE(child.wait());
    EXPECT_EQ(*data_of(frame), ~before);
  }

  core::EventLoop loop;
  ShmTransport first{loop};
  ShmTransport second{loop};
  Pair pair{first, second};
};

using Arenas = Connected;
using Slabs = Connected;

TEST_F(Arenas, PagesThatCameBackAreUsedAgain) {
  const std::byte* pages = data_of(pass_tensor());
  for (int i = 0; i < 5; ++i) EXPECT_EQ(data_of(pass_tensor()), pages);
  EXPECT_EQ(first.usage().made, kTensor);
}

TEST_F(Arenas, AKeptTensorIsNeverOverwrittenAndKeepsNoOtherAlive) {
  std::vector<Frame> sent(20);
  std::vector<Frame> held;
  for (Frame& frame : sent) {
    frame = frame_of(8, {kTensor, 4, 4 * kMiB});
    held.emplace_back(pass(pair, frame)).parts.pop_back();
    frame.parts.pop_back();
  }
  let_time_pass();
  EXPECT_TRUE(arrived(sent, held));
  EXPECT_EQ(second.usage().held, 20 * kTensor);
  EXPECT_EQ(first.usage().made, 20 * kTensor);
}

TEST_F(Arenas, MemoryFromTheSendAllocatorIsHandedOverOnce) {
  const Frame frame{.parts = {{pair.a->connection->send_allocator()(kTensor)}}};
  std::memset(data_of(frame), 1, kTensor);
  EXPECT_EQ(first.usage().held, kTensor);
  frame.parts[0].buffer.storage()->offer();
  const Frame received = pass(pair, frame);
  const Frame copy = pass(pair, frame);
  *data_of(frame) = std::byte{2};
  EXPECT_EQ(*data_of(received), std::byte{2});
  EXPECT_EQ(*data_of(copy), std::byte{1});
  EXPECT_EQ(first.usage().held, 0);
}

TEST_F(Arenas, BothEndsUnmapOneThatHoldsNothing) {
  const Frame sent = frame_of(8, {kTensor});
  Frame held = pass(pair, sent);
  let_time_pass();
  EXPECT_TRUE(arrived({sent}, {held}));
  held = {};
  let_time_pass();
  EXPECT_EQ(arena_mappings(), 0);
  pass_tensor();
}

TEST_F(Arenas, OnceTheSenderIsGoneOnlyKeptTensorsHavePages) {
  auto other = std::make_unique<Pair>(first, second);
  Frame frame = pass(*other, frame_of(8, {kTensor, kTensor, kTensor}));
  std::byte* start = data_of(frame);
  frame.parts.pop_back();
  other.reset();
  EXPECT_EQ(resident_bytes(start, 3 * kTensor), 2 * kTensor);
  frame.parts.pop_back();
  EXPECT_EQ(resident_bytes(start, 3 * kTensor), kTensor);
}

TEST_F(Arenas, SendersThatHaveLeftLeaveFewMappingsBehind) {
  std::vector<Frame> sent(3 * std::size_t{Retention::kMostLeftovers});
  std::vector<Frame> kept;
  kept.reserve(sent.size());
  for (Frame& frame : sent) kept.push_back(pass(Pair(first, second), frame = frame_of(8, {kTensor})));
  EXPECT_TRUE(arrived(sent, kept));
  EXPECT_EQ(arena_mappings(), 2 * Retention::kMostLeftovers);
}

TEST_F(Arenas, ACancelledFrameLosesNoPages) {
  const Frame streamed = frame_of(8, std::vector<std::size_t>(200, 8 * kKiB));
  Frame behind = streamed;
  behind.parts.push_back({noise(kTensor)});
  behind.ticket = 7;
  Frame ahead = streamed;
  ASSERT_FALSE(pair.a->connection->send(ahead, false));
  ASSERT_FALSE(pair.a->connection->send(behind, false));
  std::vector<Frame> dropped;
  ASSERT_TRUE(pair.a->connection->cancel(7, dropped));
  Frame last = streamed;
  ASSERT_FALSE(pair.a->connection->send(last, false));
  while (pair.b->received.size() < 2) {
    pair.a->connection->flush(dropped);
    pair.b->step();
  }
  for (const Frame& frame : pair.b->received) EXPECT_EQ(frame.size(), streamed.size());
  pair.b->received.clear();
  let_time_pass();
  EXPECT_EQ(first.usage().made, 0);
}

TEST_F(Arenas, AForkMovesKeptTensorsToPrivatePages) {
  const Frame kept = pass_tensor();
  const Frame under_way = frame_of(8, {kTensor});
  pair.a->send(under_way);
  for (int fork = 0; fork < 2; ++fork) expect_private_after_fork(kept);
  const std::vector<std::byte> before(data_of(kept), data_of(kept) + kTensor);

  pair.run([&] { return !pair.b->received.empty(); });
  const std::vector<Frame> late = std::exchange(pair.b->received, {});
  expect_private_after_fork(pass_tensor());
  let_time_pass();
  EXPECT_TRUE(arrived({under_way}, late));
  EXPECT_TRUE(std::ranges::equal(before, kept.parts[0].buffer.bytes()));
  EXPECT_EQ(first.usage().made, 0);
  EXPECT_EQ(arena_mappings(), 1);
}

TEST_F(Arenas, AForkThatFindsNoTensorChangesNothing) {
  const std::byte* pages = data_of(pass_tensor());
  EXPECT_TRUE(Child([](Child&) {}).wait());
  EXPECT_EQ(data_of(pass_tensor()), pages);
}

TEST_F(Slabs, AGiftIsPrivateAfterAFork) {
  const Frame kept = pass(pair, gift());
  ASSERT_NE(slab_of(kept), nullptr);
  for (int fork = 0; fork < 2; ++fork) expect_private_after_fork(kept);
  kept.parts[0].buffer.storage()->offer();
  ShmTransport third(loop);
  pass(Pair(second, third), kept);
}

TEST_F(Slabs, AKeptGiftDoesNotKeepItsNeighboursPages) {
  std::vector<Frame> gifts(100);
  for (Frame& frame : gifts) frame = pass(pair, gift());
  const auto is_packed = [](const Frame& a, const Frame& b) { return data_of(a) + kTensor == data_of(b); };
  const auto pair_of = std::ranges::adjacent_find(gifts, is_packed);
  ASSERT_NE(pair_of, gifts.end());
  const Frame kept = *pair_of;
  gifts.clear();
  pair.b->connection->trim();
  EXPECT_EQ(resident_bytes(data_of(kept), 2 * kTensor), kTensor);
}

TEST_F(Slabs, AGiftIsNotCopiedEvenWhenPassedOn) {
  ShmTransport third(loop);
  const Pair onward(second, third);
  Frame original = gift();
  const std::uint64_t id = slab_of(original)->id();
  Frame frame = pass(pair, std::exchange(original, {}));
  frame.parts[0].buffer = frame.parts[0].buffer.slice(Buffer::kAlignment, kTensor - kKiB);
  frame.parts[0].buffer.storage()->offer();
  frame = pass(onward, frame);
  ASSERT_NE(slab_of(frame), nullptr);
  EXPECT_EQ(slab_of(frame)->id(), id);
  EXPECT_LT(pair.a->connection->traffic().sent + onward.b->connection->traffic().received, kKiB);

  const Frame meanwhile = gift();
  EXPECT_NE(slab_of(meanwhile)->id(), id);
  frame = {};
  EXPECT_EQ(slab_of(gift())->id(), id);
}

TEST_F(Slabs, SharedMemoryThatIsNotOfferedNotAlignedOrOnlyAPartIsCopied) {
  Frame kept = gift();
  kept.parts[0].buffer.storage()->take_offer();
  Frame askew = gift();
  askew.parts[0].buffer = askew.parts[0].buffer.slice(1, kTensor - 1);
  Frame part = gift();
  part.parts[0].buffer = part.parts[0].buffer.slice(0, kTensor / 2);
  for (const Frame& frame : {kept, askew, part}) {
    const Frame copy = pass(pair, frame);
    std::memset(copy.parts[0].buffer.data(), 0, copy.size());
    EXPECT_FALSE(arrived({frame}, {copy}));
  }
}

TEST_F(Slabs, AFrameInTheRingOutlivesTheOrderToForgetItsSlab) {
  const Frame frame = gift();
  pair.a->send(frame);
  for (int i = 0; i < kManyTrims; ++i) pair.a->connection->trim();
  pair.run([&] { return !pair.b->received.empty(); });
  EXPECT_TRUE(arrived({frame}, pair.b->received));
  frame.parts[0].buffer.storage()->offer();
  EXPECT_NE(slab_of(pass(pair, frame)), nullptr);
}

TEST_F(Slabs, OnePollFindsASmallFrame) {
  for (std::size_t count = 1; count <= 3; ++count) {
    pair.a->send(frame_of(8));
    pair.b->step();
    EXPECT_EQ(pair.b->received.size(), count);
  }
}

// Where pages are 64 KiB, most capacities are not whole pages.
TEST(Slab, BothEndsCountTheSameHoldsWhateverTheCapacity) {
  Slab own(kTensor + Buffer::kAlignment, nullptr);
  Slab peers(core::Descriptor(::dup(own.file().get())), nullptr);
  EXPECT_EQ(peers.id(), own.id());
  own.add_holds(1);
  peers.drop_hold();
  EXPECT_TRUE(own.idle());
}

TEST(SlabPool, MakesNoSlabBeyondTheDescriptorQuota) {
  const DescriptorQuota quota;
  std::vector<std::shared_ptr<void>> shares;
  while (auto share = quota.take()) shares.push_back(std::move(share));
  SlabPool pool(quota);
  EXPECT_FALSE(pool.acquire(kTensor));
  shares.pop_back();
  EXPECT_TRUE(pool.acquire(kTensor));
  EXPECT_EQ(quota.take(), nullptr);
  for (int i = 0; i < kManyTrims; ++i) pool.trim();
  EXPECT_NE(quota.take(), nullptr);
}

TEST(SlabPool, KeepsNoIdleSlabBeyondTheIdleBudget) {
  SlabPool pool({});
  const std::size_t taken = core::idle_budget::limit() - kTensor;
  ASSERT_TRUE(core::idle_budget::charge(taken));
  std::ignore = std::array{pool.acquire(kTensor), pool.acquire(kTensor), pool.acquire(kTensor)};
  pool.trim();
  EXPECT_EQ(pool.bytes(), kTensor);
  core::idle_budget::refund(taken);
}

TEST(SlabAllocator, PacksSmallTensorsAndReusesTheirSlabOnceAllAreGone) {
  SlabPool pool({});
  SlabAllocator allocator(pool);
  std::vector<Frame> frames(100);
  for (Frame& frame : frames) frame.parts.push_back({allocator.allocate(1000).value()});
  for (std::size_t i = 1; i < frames.size(); ++i)
    EXPECT_EQ(frames[i].parts[0].buffer.data(), frames[i - 1].parts[0].buffer.data() + kKiB);

  const std::byte* first = frames[0].parts[0].buffer.data();
  const auto comes_again = [&] {
    int times = 0;
    for (int i = 0; i < 1000; ++i) times += allocator.allocate(1000)->data() == first ? 1 : 0;
    return times != 0;
  };
  frames.resize(1);
  EXPECT_FALSE(comes_again());
  frames.clear();
  EXPECT_TRUE(comes_again());
}

}  // namespace
}  // namespace tensorcall::transport
