// The contract of <tensorcall/transport.h>, case by case.
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <future>
#include <random>

#include <tensorcall/error.h>

#include "conformance.h"

namespace tensorcall::conformance {
namespace {

using Sizes = std::vector<std::size_t>;

// A copy of a frame with one part, in memory that faults once it is taken back.
class Borrowed {
 public:
  explicit Borrowed(const Frame& original) : frame(original), size_(original.parts[0].buffer.size()) {
    data_ = ::mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    std::memcpy(data_, original.parts[0].buffer.data(), size_);
    frame.parts[0].buffer = Buffer::view(data_, size_);
  }
  Borrowed(const Borrowed&) = delete;
  Borrowed& operator=(const Borrowed&) = delete;
  ~Borrowed() { ::munmap(data_, size_); }

  void take_back() const { ASSERT_EQ(::mprotect(data_, size_, PROT_NONE), 0); }

  Frame frame;

 private:
  std::size_t size_;
  void* data_;
};

// Lends memory for the first and the last buffer of a frame, as a caller does for its reply.
class Lender {
 public:
  Lender(End& end, const Frame& frame) {
    for (const Frame::Part& part : frame.parts) memory.push_back(Buffer::allocate(part.buffer.size()));
    end.intake.place = [this, head = frame.head](auto seen, std::span<const std::uint64_t> sizes) {
      std::vector<Buffer> lent;
      if (!std::ranges::equal(seen, head)) return lent;
      was_asked = true;
      lent.resize(sizes.size());
      for (const std::size_t i : {std::size_t{0}, sizes.size() - 1})
        lent[i] = {memory[i].data(), sizes[i], storage};
      return lent;
    };
  }

  const detail::Ref<LentMemory> storage = detail::make_ref<LentMemory>();
  std::vector<Buffer> memory;
  bool was_asked = false;
};

Frame random_frame(std::mt19937& random, int size_bits) {
  Sizes sizes(random() % 3);
  for (std::size_t& size : sizes) size = random() % (std::size_t{2} << random() % size_bits);
  return frame_of(8 + random() % 200, sizes);
}

// Frames of the two sizes that tests interrupt: one that takes several steps, and one that takes few.
constexpr std::size_t kLong = 2 * kMiB + 300 * kKiB;
constexpr std::size_t kShort = 300 * kKiB;

TEST_P(Conformance, HasAName) { EXPECT_NE(transport->name(), ""); }

TEST_P(Conformance, DeliversEmptyHeadsAndParts) {
  const std::vector<Frame> frames = {frame_of(0),
                                     frame_of(1),
                                     frame_of(0, {0}),
                                     frame_of(0, {1}),
                                     frame_of(5, {0, 0}),
                                     frame_of(0, {0, 100 * kKiB, 0}),
                                     frame_of(9, {0, 7, 0}),
                                     frame_of(0)};
  EXPECT_TRUE(arrived(frames, connect().transfer(frames)));
}

TEST_P(Conformance, DeliversSizesAroundEveryThreshold) {
  const Pair pair = connect();
  for (const std::size_t edge : {4 * kKiB, 16 * kKiB, 64 * kKiB, 256 * kKiB, kMiB, kMiB + 64 * kKiB}) {
    std::vector<Frame> frames;
    // A threshold may or may not count the framing.
    for (const std::size_t size : {edge - 40, edge - 24, edge - 16, edge - 1, edge, edge + 1}) {
      frames.push_back(frame_of(0, {size}));
      EXPECT_TRUE(arrived({frames.back()}, pair.transfer({frames.back()}))) << size;
    }
    EXPECT_TRUE(arrived(frames, pair.transfer(frames))) << edge;
  }
}

TEST_P(Conformance, DeliversThousandsOfParts) {
  const Pair pair = connect();
  for (const std::size_t largest : Sizes{1, 9, 6000}) {
    Sizes sizes(2500);
    for (std::size_t i = 0; i < sizes.size(); ++i) sizes[i] = i * 37 % largest;
    const std::vector<Frame> frames = {frame_of(3, sizes), frame_of(8), frame_of(4, sizes)};
    EXPECT_TRUE(arrived(frames, pair.transfer(frames))) << largest;
  }
}

TEST_P(Conformance, GathersMorePartsThanOneSystemCallTakes) {
  const Pair pair = connect();
  for (const std::size_t piece : Sizes{3, 700}) {
    Frame frame = frame_of(8, Sizes(3000, piece));
    for (std::size_t i = 0; i < frame.parts.size(); ++i) frame.parts[i].continues = i % 2000 != 0;
    frame.parts[7].buffer = frame.parts[2000].buffer = {};
    warm_up(pair, frame);
  }
}

TEST_P(Conformance, DeliversLargeHeads) {
  const std::vector<Frame> frames = {frame_of(129), frame_of(20 * kKiB), frame_of(2 * kMiB + 1),
                                     frame_of(kShort, {kShort}), frame_of(kShort, {kShort, 1})};
  EXPECT_TRUE(arrived(frames, connect().transfer(frames)));
}

TEST_P(Conformance, ReceivedBuffersAreWritableAndOutliveTheTransport) {
  const std::vector<Frame> frames(4, frame_of(8, {1, 5000, 100 * kKiB + 1, kMiB}));
  std::vector<Frame> received = connect().transfer(frames);
  transport.reset();
  while (!received.empty()) {
    // Writing to one frame must change neither the others nor the sender's memory.
    ASSERT_TRUE(arrived({received.size(), frames[0]}, received));
    for (const Frame::Part& part : received.back().parts)
      std::memset(part.buffer.data(), 0, part.buffer.size());
    received.pop_back();
  }
}

TEST_P(Conformance, DoesNotReadAFrameThatItHasHandedBack) {
  const Pair pair = connect();
  std::vector<Frame> frames;
  for (const std::size_t size : Sizes{8, 4 * kKiB, 60 * kKiB, kShort, kShort, kShort, kLong, kLong}) {
    const Borrowed borrowed(frames.emplace_back(frame_of(8, {size})));
    pair.a->send(borrowed.frame, true);
    pair.run([&] { return pair.a->held() == 0; });
    borrowed.take_back();
    pair.run([&] { return pair.b->received.size() == frames.size(); });
  }
  EXPECT_TRUE(arrived(frames, pair.b->received));
}

TEST_P(Conformance, SendsWhatWasPutOffEvenIfNothingFollows) {
  const Pair pair = connect();
  for (const std::size_t count : Sizes{1, 1000}) {
    std::vector<Frame> frames(count);
    for (Frame& frame : frames) frame = frame_of(8, {300});
    EXPECT_TRUE(arrived(frames, pair.transfer(frames, true)));
  }
}

TEST_P(Conformance, MovesBothWaysAtOnceUnderBackPressure) {
  const Pair pair = connect();
  std::mt19937 random(1);
  std::vector<Frame> frames(300, frame_of(8, {kLong}));
  for (std::size_t i = 0; i < frames.size(); ++i) {
    if (i % 75 != 30) frames[i] = random_frame(random, 17);
  }
  for (End* end : {pair.a.get(), pair.b.get()}) {
    for (const Frame& frame : frames) end->send(frame, random() % 2 == 0);
    while (end->connection->flush(end->finished)) {
    }
  }
  pair.run([&] { return pair.a->received.size() + pair.b->received.size() == 2 * frames.size(); });
  EXPECT_TRUE(arrived(frames, pair.a->received));
  EXPECT_TRUE(arrived(frames, pair.b->received));
}

TEST_P(Conformance, ASmallFrameOvertakesALargeOne) {
  if (!GetParam().overtakes) GTEST_SKIP() << "the transport does not claim this";
  const Pair pair = connect();
  const std::vector<Frame> frames = {frame_of(8, {10 * kMiB, 10 * kMiB}), frame_of(8)};
  for (int round = 0; round < 2; ++round) {
    const std::vector<Frame> received = pair.transfer(frames);
    ASSERT_TRUE(arrived(frames, received));
    EXPECT_TRUE(received.front().parts.empty());
  }
}

// Lets go of two frames, the second of which waits behind the first, after `steps` steps of each end.
void interrupt(const Pair& pair, int steps, bool cancel) {
  End& sender = *pair.a;
  const Frame originals[] = {frame_of(8, {kLong}), frame_of(8, {kShort})};
  const Borrowed borrowed[] = {Borrowed(originals[0]), Borrowed(originals[1])};
  const std::uint64_t tickets[] = {sender.send(borrowed[0].frame), sender.send(borrowed[1].frame)};
  for (int step = 0; step < steps; ++step) {
    sender.step();
    pair.b->step();
  }
  std::vector<Frame> expected = {frame_of(8), frame_of(8, {kShort})};
  for (const int i : {steps % 2, 1 - steps % 2}) {
    // Writing may go on between the steps.
    while (!cancel && steps % 3 != 0 && !sender.connection->detach_some(tickets[i])) {
      sender.step();
      pair.b->step();
    }
    if (!cancel && steps % 3 == 0) sender.connection->detach(tickets[i]);
    if (cancel && sender.connection->cancel(tickets[i], sender.finished)) {
      EXPECT_EQ(sender.finished.back().ticket, tickets[i]);
    } else {
      if (cancel) sender.connection->detach(tickets[i]);
      expected.push_back(originals[i]);
    }
    borrowed[i].take_back();
  }
  sender.send(expected[0]);
  sender.send(expected[1]);
  pair.run([&] { return pair.b->received.size() >= expected.size() && sender.held() == 0; });
  EXPECT_TRUE(arrived(expected, std::exchange(pair.b->received, {}))) << "after " << steps << " steps";
}

TEST_P(Conformance, ADetachedFrameArrivesWithoutItsMemoryBeingRead) {
  const Pair warm = connect();
  for (const int steps : {0, 1, 2, 3, 9}) {
    const auto fresh = GetParam().make();
    interrupt(Pair(*fresh, *fresh, GetParam()), steps, false);
    if (steps == 0) warm_up(warm, frame_of(8, {kLong}));
    interrupt(warm, steps, false);
  }
}

TEST_P(Conformance, ACancelledFrameArrivesWholeOrNeverAndItsMemoryIsNotRead) {
  const Pair warm = connect();
  for (const int steps : {0, 1, 2, 3, 9}) {
    const auto fresh = GetParam().make();
    interrupt(Pair(*fresh, *fresh, GetParam()), steps, true);
    if (steps == 0) warm_up(warm, frame_of(8, {kLong}));
    interrupt(warm, steps, true);
  }
}

TEST_P(Conformance, IgnoresTicketsThatItDoesNotHold) {
  const Pair pair = connect();
  const Frame frame = frame_of(8, {kLong});
  const std::uint64_t other = pair.a->send(frame) + 1;
  pair.a->connection->detach(other);
  EXPECT_FALSE(pair.a->connection->cancel(other, pair.a->finished));
  pair.run([&] { return !pair.b->received.empty(); });
  EXPECT_TRUE(arrived({frame}, pair.b->received));
}

TEST_P(Conformance, ChecksLimitsBeforeAllocating) {
  const Limits limits{.max_message_bytes = kShort, .max_metadata_bytes = 1000, .max_tensors = 3};
  const Frame largest = frame_of(1000, {0, 0, kShort - 1000});
  for (const Frame& frame : {frame_of(1001), frame_of(8, {1, 1, 1, 1}), frame_of(1, {1, kShort - 1})}) {
    const Pair pair = connect();
    pair.b->intake.limits = limits;
    warm_up(pair, largest);
    pair.b->intake.allocate = [](std::size_t size, Device) {
      ADD_FAILURE() << "allocated " << size << " bytes";
      return Buffer::allocate(size);
    };
    EXPECT_THROW(pair.transfer({frame}), SerializationError);
  }
}

TEST_P(Conformance, ReadsIntoLentMemoryIfItPlaces) {
  const Pair pair = connect();
  for (const std::size_t head_size : {std::size_t{100}, 100 * kKiB, kLong}) {
    const Frame frame = frame_of(head_size, {kLong, 0, 5, 1000});
    Lender lender(*pair.b, frame);
    const std::vector<Frame> received = pair.transfer({frame});
    ASSERT_TRUE(arrived({frame}, received));
    if (!GetParam().places) return;
    EXPECT_EQ(received[0].parts[0].buffer.data(), lender.memory[0].data());
    EXPECT_EQ(received[0].parts[3].buffer.data(), lender.memory[3].data());
  }
}

TEST_P(Conformance, NeverWritesToMemoryThatWasTakenBack) {
  const Pair pair = connect();
  for (const std::size_t moved : {std::size_t{0}, 3 * kMiB}) {
    const Frame frame = frame_of(100, {8 * kMiB, 5, 1000});
    Lender lender(*pair.b, frame);
    const std::uint64_t before = pair.b->connection->traffic().received;
    pair.a->send(frame);
    pair.run([&] {
      return !pair.b->received.empty() ||
             (lender.was_asked && pair.b->connection->traffic().received >= before + moved);
    });
    lender.storage->take_back();
    for (const Buffer& buffer : lender.memory) std::memset(buffer.data(), 0, buffer.size());
    pair.run([&] { return !pair.b->received.empty() && pair.a->held() == 0; });
    EXPECT_TRUE(std::ranges::equal(std::exchange(pair.b->received, {})[0].head, frame.head));
    const Buffer zeros = Buffer::allocate(8 * kMiB);
    std::memset(zeros.data(), 0, zeros.size());
    for (const Buffer& buffer : lender.memory)
      EXPECT_EQ(std::memcmp(buffer.data(), zeros.data(), buffer.size()), 0);
    const std::vector<Frame> later = {frame_of(8), frame_of(8, {kShort})};
    EXPECT_TRUE(arrived(later, pair.transfer(later)));
    if (!lender.was_asked) return;
  }
}

TEST_P(Conformance, NeverLosesAWakeUp) {
  const Pair pair = connect();
  std::mt19937 seeded(2);
  std::vector<Frame> frames(500);
  for (Frame& frame : frames) frame = random_frame(seeded, seeded() % 8 == 0 ? 20 : 10);
  std::atomic<int> running = 2;
  // The ends take turns, so each has nothing to do, and may be going to sleep, just as the other sends.
  const auto play = [&](End& end, const End& other, std::size_t lead) {
    std::mt19937 random(lead);
    for (std::size_t turn = 0; turn < frames.size(); ++turn) {
      End::run({&end}, [&] { return end.received.size() >= turn + lead; });
      if (random() % 2 == 0) end.connection->disarm();
      end.send(frames[turn], random() % 4 == 0);
      for (auto polls = random() % 4; polls != 0; --polls) end.step();
      if (random() % 8 == 0) end.connection->trim();
    }
    End::run({&end}, [&] { return end.received.size() == frames.size(); });
    --running;
    other.wake();
    End::run({&end}, [&] { return running == 0; });
  };
  auto second = std::async(std::launch::async, [&] { play(*pair.b, *pair.a, 1); });
  play(*pair.a, *pair.b, 0);
  second.get();
  EXPECT_TRUE(arrived(frames, pair.a->received));
  EXPECT_TRUE(arrived(frames, pair.b->received));
}

TEST_P(Conformance, ThePeerSeesACloseAfterWhatWasSent) {
  Pair pair = connect();
  const std::vector<Frame> frames = {frame_of(8), frame_of(8, {20 * kKiB}), frame_of(8, {20 * kKiB})};
  for (const Frame& frame : frames) pair.a->send(frame);
  End::run({pair.a.get()}, [&] { return pair.a->held() == 0; });
  pair.a.reset();
  EXPECT_THROW(End::run({pair.b.get()}, [] { return false; }), Error);
  EXPECT_TRUE(arrived(frames, pair.b->received));
}

TEST_P(Conformance, ABlockedSenderSeesACloseAndThenLetsGoOfItsFrames) {
  Pair pair = connect();
  const auto owner = std::make_shared<int>();
  Frame frame = frame_of(8, {16 * kMiB});
  frame.parts[0].buffer = Buffer::adopt(frame.parts[0].buffer.data(), 16 * kMiB, owner);
  pair.a->send(std::move(frame));
  while (pair.a->step()) {
  }
  pair.b.reset();
  EXPECT_THROW(End::run({pair.a.get()}, [] { return false; }), Error);
  pair.a.reset();
  EXPECT_EQ(owner.use_count(), 1);
}

TEST_P(Conformance, ReadsNoFrameOnceItIsHalted) {
  for (const int steps : {0, 1, 3}) {
    const Pair pair = connect();
    warm_up(pair, frame_of(8, {kShort}));
    const Borrowed borrowed(frame_of(8, {16 * kMiB}));
    pair.a->send(borrowed.frame);
    for (int step = 0; step < steps; ++step) pair.a->step();
    pair.a->connection->halt();
    borrowed.take_back();
    // This makes room, so a thread that was still writing would fault.
    const auto see_it_close = [&] {
      while (pair.b->step()) {
      }
      pair.a->connection.reset();
      End::run({pair.b.get()}, [] { return false; });
    };
    EXPECT_THROW(see_it_close(), Error);
  }
}

TEST_P(Conformance, ADestroyedListenerRefusesWithAReason) {
  auto listener = transport->listen({GetParam().listen_host}, [](auto) { ADD_FAILURE() << "accepted"; });
  const Endpoint where = listener->endpoint();
  listener.reset();
  const Dialled dialled = dial(*transport, where);
  EXPECT_EQ(dialled.connection, nullptr);
  EXPECT_NE(dialled.refusal, "");
}

TEST_P(Conformance, NoCallbackOutlivesItsListener) {
  for (int round = 0; round < 20; ++round) {
    const auto gone = std::make_shared<std::atomic<bool>>(false);
    auto listener = transport->listen({GetParam().listen_host}, [gone](auto) { EXPECT_FALSE(*gone); });
    const auto answered = std::make_shared<std::promise<void>>();
    const std::future<void> answer = answered->get_future();
    transport->connect(listener->endpoint(), [answered](auto, const auto&) { answered->set_value(); });
    listener.reset();
    *gone = true;
    answer.wait();
  }
}

TEST_P(Conformance, CountsTheSameTrafficAtBothEnds) {
  const Pair pair = connect();
  const Frame frame = frame_of(100, {7, kShort});
  for (std::uint64_t count = 1; count <= 3; ++count) {
    pair.transfer({frame});
    const Connection::Traffic traffic = pair.a->connection->traffic();
    EXPECT_EQ(traffic.sent, pair.b->connection->traffic().received);
    EXPECT_GE(traffic.sent, count * frame.size());
    EXPECT_LT(traffic.sent + traffic.received, count * frame.size() * 11 / 10);
  }
}

}  // namespace
}  // namespace tensorcall::conformance
