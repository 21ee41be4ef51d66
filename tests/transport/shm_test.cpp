// The parts of the shared-memory transport: rings, slabs, and the notes that pass them.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <random>

#include <gmock/gmock.h>

#include "tests/transport/conformance.h"
#include "transport/shm/ring.h"
#include "transport/shm/shared_file.h"
#include "transport/shm/shm_connection.h"
#include "transport/shm/shm_transport.h"
#include "transport/shm/slab_directory.h"

namespace tensorcall::transport {
namespace {

using conformance::arrived;
using conformance::frame_of;
using conformance::kKiB;
using conformance::kMiB;
using conformance::noise;
using conformance::Pair;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr std::size_t kTensor = 100 * kKiB;
// More than it takes for anything unused to be forgotten.
constexpr int kManyTrims = 20;

class RingTest : public testing::Test {
 protected:
  std::size_t write(const Buffer& bytes) { return writer.write({{{bytes.data(), bytes.size()}}}); }
  std::size_t read(std::size_t size) { return reader.read({{{landing.data(), size}}}); }
  void fill() {
    while (write(noise(Ring::kCapacity)) != 0) {
    }
  }

  std::unique_ptr<Ring> ring{new Ring{.salt = 0x9e3779b97f4a7c15}};
  RingWriter writer{*ring};
  RingReader reader{*ring};
  Buffer landing = Buffer::allocate(Ring::kCapacity);
};

TEST_F(RingTest, KeepsBytesInOrderAcrossManyWraps) {
  const Buffer source = noise(8 * kMiB);
  std::mt19937 random(3);
  const auto some = [&] { return 1 + random() % (std::size_t{2} << random() % 17); };
  for (std::size_t written = 0, taken = 0; taken < source.size();) {
    if (written < source.size())
      written += write(source.slice(written, std::min(some(), source.size() - written)));
    const std::size_t size = read(some());
    ASSERT_EQ(std::memcmp(landing.data(), source.data() + taken, size), 0) << "at " << taken;
    taken += size;
    reader.must_wake_writer();
  }
  EXPECT_FALSE(reader.has_data());
}

TEST_F(RingTest, WakesASleepingReaderOnceAndAPollingOneNever) {
  write(noise(1));
  EXPECT_FALSE(writer.must_wake_reader());
  EXPECT_FALSE(reader.sleep());
  read(1);
  EXPECT_TRUE(reader.sleep());
  EXPECT_FALSE(writer.must_wake_reader()) << "the reader has taken that record already";
  write(noise(1));
  EXPECT_TRUE(writer.must_wake_reader());
  write(noise(1));
  EXPECT_FALSE(writer.must_wake_reader());
  read(2);
  EXPECT_TRUE(reader.sleep());
  reader.stay_awake();
  write(noise(1));
  EXPECT_FALSE(writer.must_wake_reader());
}

TEST_F(RingTest, WakesABlockedWriterOnceWhenThereIsRoom) {
  fill();
  EXPECT_TRUE(writer.sleep());
  int wakes = 0;
  while (read(1000) != 0) wakes += reader.must_wake_writer() ? 1 : 0;
  EXPECT_EQ(wakes, 1);
  EXPECT_FALSE(writer.sleep());
}

TEST_F(RingTest, ACorruptRecordIsAnError) {
  write(noise(1));
  for (const std::uint64_t size : {std::uint64_t{0}, std::uint64_t{Ring::kCapacity}, ~std::uint64_t{0}}) {
    std::memcpy(ring->records + sizeof size, &size, sizeof size);
    EXPECT_THROW(RingReader(*ring).read({{{landing.data(), 1}}}), SerializationError) << size;
  }
}

TEST_F(RingTest, ACorruptReleasePositionIsAnError) {
  fill();
  for (const std::uint64_t released : {std::size_t{1}, Ring::kCapacity + 64}) {
    ring->released = released;
    EXPECT_THROW(write(noise(1)), SerializationError) << released;
  }
}

const Slab* slab_of(const Frame& frame, std::size_t part = 0) {
  const auto* hold = dynamic_cast<SlabHold*>(frame.parts[part].buffer.storage());
  return hold != nullptr ? hold->slab().get() : nullptr;
}

class Slabs : public testing::Test {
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

  core::EventLoop loop;
  ShmTransport first{loop};
  ShmTransport second{loop};
  Pair pair{first, second};
};

TEST_F(Slabs, TheFirstTransferStreamsAndLaterOnesShareOneSlab) {
  EXPECT_EQ(slab_of(pass_tensor()), nullptr);
  const Slab* slab = slab_of(pass_tensor());
  ASSERT_NE(slab, nullptr);
  for (int i = 0; i < 5; ++i) EXPECT_EQ(slab_of(pass_tensor()), slab);
}

TEST_F(Slabs, AHeldTensorIsNeverOverwritten) {
  std::vector<Frame> sent(20);
  std::vector<Frame> held;
  for (Frame& frame : sent) {
    frame = frame_of(8, {kTensor, kTensor});
    // One of the two is enough to keep the slab.
    held.emplace_back(pass(pair, frame)).parts.pop_back();
    frame.parts.pop_back();
  }
  EXPECT_TRUE(arrived(sent, held));
  EXPECT_GE(std::count_if(held.begin(), held.end(), [](const Frame& frame) { return slab_of(frame); }), 2);
}

TEST_F(Slabs, ASmallBufferDoesNotKeepASlabAlive) {
  pass_tensor();
  const Frame frame = pass(pair, frame_of(8, {4, kTensor}));
  EXPECT_EQ(slab_of(frame, 0), nullptr);
  EXPECT_NE(slab_of(frame, 1), nullptr);
}

TEST_F(Slabs, AGiftIsNotCopiedEvenWhenPassedOn) {
  ShmTransport third(loop);
  const Pair onward(second, third);
  Frame original = gift();
  const std::uint64_t id = slab_of(original)->id();
  Frame frame = pass(pair, std::exchange(original, {}));
  frame.parts[0].buffer = frame.parts[0].buffer.slice(Buffer::kAlignment, kTensor / 2);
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

TEST_F(Slabs, SharedMemoryThatIsNotOfferedOrNotAlignedIsCopied) {
  Frame kept = gift();
  kept.parts[0].buffer.storage()->take_offer();
  Frame askew = gift();
  askew.parts[0].buffer = askew.parts[0].buffer.slice(1, kTensor - 1);
  for (const Frame& frame : {kept, askew}) {
    const Frame copy = pass(pair, frame);
    std::memset(copy.parts[0].buffer.data(), 0, copy.size());
    EXPECT_FALSE(arrived({frame}, {copy}));
  }
}

TEST_F(Slabs, BothEndsLetGoOfAnUnusedSlabOnceItsTensorsAreFreed) {
  pass_tensor();
  const Frame sent = frame_of(8, {kTensor});
  Frame held = pass(pair, sent);
  const std::weak_ptr<Slab> mapped = dynamic_cast<SlabHold&>(*held.parts[0].buffer.storage()).slab();
  for (int i = 0; i < kManyTrims; ++i) {
    first.trim();
    pair.a->connection->trim();
  }
  pair.run([&] { return mapped.use_count() == 1; });
  EXPECT_TRUE(arrived({sent}, {held}));
  held = {};
  EXPECT_TRUE(mapped.expired());
  EXPECT_EQ(slab_of(pass_tensor()), nullptr);
  EXPECT_NE(slab_of(pass_tensor()), nullptr);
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

TEST(SlabPool, MakesASlabForASizeThatComesEveryFewSeconds) {
  SlabPool pool(SlabPool::Growth::on_repeat, {});
  EXPECT_FALSE(pool.acquire(kTensor));
  for (int i = 0; i < 3; ++i) pool.trim();
  EXPECT_TRUE(pool.acquire(kTensor));
}

TEST(SlabPool, MakesNoSlabBeyondTheDescriptorQuota) {
  const DescriptorQuota quota;
  std::vector<std::shared_ptr<void>> shares;
  while (auto share = quota.take()) shares.push_back(std::move(share));
  SlabPool pool(SlabPool::Growth::eager, quota);
  EXPECT_FALSE(pool.acquire(kTensor));
  shares.pop_back();
  EXPECT_TRUE(pool.acquire(kTensor));
  EXPECT_EQ(quota.take(), nullptr);
  for (int i = 0; i < kManyTrims; ++i) pool.trim();
  EXPECT_NE(quota.take(), nullptr);
}

TEST(SlabAllocator, PacksSmallTensorsAndReusesTheirSlabOnceAllAreGone) {
  SlabPool pool(SlabPool::Growth::eager, {});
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

// A directory whose peer is the test.
class Directory : public testing::Test {
 protected:
  static std::array<int, 2> socket_pair() {
    std::array<int, 2> ends{};
    core::check(::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, ends.data()), "no socket pair");
    return ends;
  }
  static core::Descriptor memory_file(int seals) {
    core::Descriptor file(::memfd_create("test", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    EXPECT_TRUE(::ftruncate(file.get(), kMiB) == 0 && ::fcntl(file.get(), F_ADD_SEALS, seals) == 0);
    return file;
  }
  Location offer(const core::Descriptor& file) {
    EXPECT_TRUE(peer.send({Note::Type::copy_slab, ++number}, file));
    return Location{number} << 32;
  }

  std::array<int, 2> sockets = socket_pair();
  SideChannel peer{core::Descriptor(sockets[0])};
  SideChannel own{core::Descriptor(sockets[1])};
  SlabDirectory directory{own, {}};
  std::uint32_t number = 0;
};

TEST_F(Directory, RefusesAFileThatCouldShrink) {
  const core::Descriptor file(::memfd_create("unsealed", MFD_CLOEXEC));
  ASSERT_EQ(::ftruncate(file.get(), kMiB), 0);
  const Location start = offer(file);
  EXPECT_THAT([&] { directory.locate(start, 1); }, ThrowsMessage<Error>(HasSubstr("not sealed")));
}

TEST_F(Directory, RefusesDescriptorsThatAreNotSharedMemory) {
  const std::array<int, 2> ends = socket_pair();
  const std::string temporary = std::filesystem::temp_directory_path();
  const core::Descriptor ordinary(::open(temporary.c_str(), O_TMPFILE | O_RDWR, 0600));
  ASSERT_EQ(::ftruncate(ordinary.get(), kMiB), 0);
  for (const int fd : {ends[0], ends[1], ::dup(ordinary.get()), ::open("/dev/zero", O_RDWR),
                       ::open(temporary.c_str(), O_RDONLY)}) {
    const Location start = offer(core::Descriptor(fd));
    EXPECT_THAT([&] { directory.locate(start, 1); }, ThrowsMessage<Error>(HasSubstr("not sealed"))) << fd;
  }
}

TEST_F(Directory, RefusesAFileInHugePages) {
  const core::Descriptor file(::memfd_create("huge", MFD_CLOEXEC | MFD_ALLOW_SEALING | MFD_HUGETLB));
  if (!file) GTEST_SKIP() << "this kernel has no hugetlbfs";
  ASSERT_EQ(::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK), 0);
  const Location start = offer(file);
  EXPECT_THAT([&] { directory.locate(start, 1); }, ThrowsMessage<Error>(HasSubstr("ordinary pages")));
}

TEST_F(Directory, RefusesAFileWhoseTrailerCannotBeWritten) {
  const core::Descriptor file = memory_file(F_SEAL_SHRINK | F_SEAL_WRITE);
  const Location start = offer(file);
  EXPECT_THAT([&] { directory.locate(start, 1); }, ThrowsMessage<Error>(HasSubstr("cannot map")));
}

// The second file has only the seal that the receiver asks for, so its owner may still set others.
TEST_F(Directory, APeerCannotTakeAwayThePagesOfASlabThatIsMapped) {
  for (const core::Descriptor& file : {create_shared_file("slab", kMiB), memory_file(F_SEAL_SHRINK)}) {
    const Buffer buffer = directory.locate(offer(file), kTensor);
    std::memset(buffer.data(), 1, kTensor);
    ::fcntl(file.get(), F_ADD_SEALS, 0);
    EXPECT_NE(::ftruncate(file.get(), 0), 0);
    EXPECT_LT(::open(("/proc/self/fd/" + std::to_string(file.get())).c_str(), O_RDWR | O_TRUNC), 0);
    // No seal that leaves a file writable forbids this, and the holes read as zeros.
    EXPECT_EQ(::fallocate(file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, kMiB), 0);
    EXPECT_EQ(std::count(buffer.data(), buffer.data() + kTensor, std::byte{0}), kTensor);
  }
}

TEST_F(Directory, ADialerRefusesRingsThatCouldShrinkOrAreTooSmall) {
  const auto dialling = [](const core::Descriptor& file) {
    const std::array<int, 2> ends = socket_pair();
    SideChannel(core::Descriptor(ends[0])).send({Note::Type::rings}, file);
    ShmConnection::dial(SideChannel(core::Descriptor(ends[1])), std::make_shared<SlabPools>());
  };
  EXPECT_NO_THROW(dialling(memory_file(F_SEAL_SHRINK)));
  EXPECT_THAT([&] { dialling(memory_file(F_SEAL_GROW)); }, ThrowsMessage<Error>(HasSubstr("not sealed")));
  EXPECT_THAT([&] { dialling(core::Descriptor::socket(AF_UNIX, SOCK_STREAM)); },
              ThrowsMessage<Error>(HasSubstr("not sealed")));
  EXPECT_THAT([&] { dialling(create_shared_file("one ring", sizeof(Ring))); },
              ThrowsMessage<Error>(HasSubstr("too small")));
}

TEST_F(Directory, RefusesAFileWithNoPlaceForItsTrailer) {
  const Location start = offer(create_shared_file("tiny", core::Mapping::kPage));
  EXPECT_THROW(directory.locate(start, 0), SerializationError);
}

TEST_F(Directory, RefusesLocationsOutsideItsSlabs) {
  const Slab slab(kTensor, nullptr);
  const Location start = offer(slab.file());
  EXPECT_EQ(directory.locate(start, slab.capacity()).size(), slab.capacity());
  EXPECT_THROW(directory.locate(start, slab.capacity() + 1), SerializationError);
  EXPECT_THROW(directory.locate(start + 1, slab.capacity()), SerializationError);
  EXPECT_THROW(directory.locate(start + 1, ~std::size_t{0}), SerializationError);
  EXPECT_THROW(directory.locate(start + 0xffffffff, 0), SerializationError);
  EXPECT_THROW(directory.locate(2 * start, 1), SerializationError);
}

TEST_F(Directory, LocatesSharedViewsBeyondFourGiB) {
  const Slab slab(6144 * kMiB, nullptr);
  std::byte* view = slab.data() + 5120 * kMiB + 2;
  *view = std::byte{7};
  SlabDirectory senders(peer, {});
  EXPECT_EQ(senders.announce(slab, Note::Type::shared_slab, view + 1), kInStream);
  EXPECT_EQ(*directory.locate(senders.announce(slab, Note::Type::shared_slab, view), 1).data(), *view);
}

TEST_F(Directory, RefusesUnexpectedNotes) {
  for (const Note::Type type :
       {Note::Type::rings, Note::Type::copy_slab, Note::Type::shared_slab, Note::Type{99}}) {
    peer.send({type, 1});
    EXPECT_THROW(directory.read_notes(), SerializationError);
  }
}

}  // namespace
}  // namespace tensorcall::transport
