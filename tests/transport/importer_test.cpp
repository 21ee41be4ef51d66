// What the receiver makes of the shared memory that a peer passes it.
#include "transport/shm/importer.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>

#include <gmock/gmock.h>

#include "tests/transport/conformance.h"
#include "transport/shm/exporter.h"
#include "transport/shm/shared_file.h"
#include "transport/shm/shm_connection.h"

namespace tensorcall::transport {
namespace {

using conformance::kKiB;
using conformance::kMiB;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr std::size_t kPassed = 100 * kKiB;

// An importer whose peer is the test.
class Imports : public testing::Test {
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
  Buffer take(Location location, std::size_t size) { return importer.take(location, size, {}); }
  Location offer(const core::Descriptor& file, Note::Type type = Note::Type::arena) {
    EXPECT_TRUE(peer.send({type, ++number}, file));
    return Location{number} << 32;
  }

  std::array<int, 2> sockets = socket_pair();
  SideChannel peer{core::Descriptor(sockets[0])};
  SideChannel own{core::Descriptor(sockets[1])};
  Importer importer{own, {}, std::make_shared<Retention>()};
  std::uint32_t number = 0;
};

TEST_F(Imports, RefusesAFileThatCouldShrink) {
  const core::Descriptor file(::memfd_create("unsealed", MFD_CLOEXEC));
  ASSERT_EQ(::ftruncate(file.get(), kMiB), 0);
  const Location start = offer(file);
  EXPECT_THAT([&] { take(start, 1); }, ThrowsMessage<Error>(HasSubstr("not sealed")));
}

TEST_F(Imports, RefusesDescriptorsThatAreNotSharedMemory) {
  const std::array<int, 2> ends = socket_pair();
  const std::string temporary = std::filesystem::temp_directory_path();
  const core::Descriptor ordinary(::open(temporary.c_str(), O_TMPFILE | O_RDWR, 0600));
  ASSERT_EQ(::ftruncate(ordinary.get(), kMiB), 0);
  for (const int fd : {ends[0], ends[1], ::dup(ordinary.get()), ::open("/dev/zero", O_RDWR),
                       ::open(temporary.c_str(), O_RDONLY)}) {
    const Location start = offer(core::Descriptor(fd));
    EXPECT_THAT([&] { take(start, 1); }, ThrowsMessage<Error>(HasSubstr("not sealed"))) << fd;
  }
}

TEST_F(Imports, RefusesAFileInHugePages) {
  const core::Descriptor file(::memfd_create("huge", MFD_CLOEXEC | MFD_ALLOW_SEALING | MFD_HUGETLB));
  if (!file) GTEST_SKIP() << "this kernel has no hugetlbfs";
  ASSERT_EQ(::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK), 0);
  const Location start = offer(file);
  EXPECT_THAT([&] { take(start, 1); }, ThrowsMessage<Error>(HasSubstr("ordinary pages")));
}

TEST_F(Imports, RefusesAFileWhoseTrailerCannotBeWritten) {
  const core::Descriptor file = memory_file(F_SEAL_SHRINK | F_SEAL_WRITE);
  const Location start = offer(file);
  EXPECT_THAT([&] { take(start, 1); }, ThrowsMessage<Error>(HasSubstr("cannot map")));
}

// The second file has only the seal that the receiver asks for, so its owner may still set others.
TEST_F(Imports, APeerCannotTakeAwayThePagesOfAnArenaThatIsMapped) {
  for (const core::Descriptor& file : {create_shared_file("slab", kMiB), memory_file(F_SEAL_SHRINK)}) {
    const Buffer buffer = take(offer(file), kPassed);
    std::memset(buffer.data(), 1, kPassed);
    ::fcntl(file.get(), F_ADD_SEALS, 0);
    EXPECT_NE(::ftruncate(file.get(), 0), 0);
    EXPECT_LT(::open(("/proc/self/fd/" + std::to_string(file.get())).c_str(), O_RDWR | O_TRUNC), 0);
    // No seal that leaves a file writable forbids this, and the holes read as zeros.
    EXPECT_EQ(::fallocate(file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, kMiB), 0);
    EXPECT_EQ(std::count(buffer.data(), buffer.data() + kPassed, std::byte{0}), kPassed);
  }
}

TEST_F(Imports, ADialerRefusesRingsThatCouldShrinkOrAreTooSmall) {
  const auto dialling = [](const core::Descriptor& file) {
    const std::array<int, 2> ends = socket_pair();
    SideChannel(core::Descriptor(ends[0])).send({Note::Type::rings}, file);
    ShmConnection::dial(SideChannel(core::Descriptor(ends[1])));
  };
  EXPECT_NO_THROW(dialling(memory_file(F_SEAL_SHRINK)));
  EXPECT_THAT([&] { dialling(memory_file(F_SEAL_GROW)); }, ThrowsMessage<Error>(HasSubstr("not sealed")));
  EXPECT_THAT([&] { dialling(core::Descriptor::socket(AF_UNIX, SOCK_STREAM)); },
              ThrowsMessage<Error>(HasSubstr("not sealed")));
  EXPECT_THAT([&] { dialling(create_shared_file("one ring", sizeof(Ring))); },
              ThrowsMessage<Error>(HasSubstr("too small")));
}

TEST_F(Imports, RefusesAFileWithNoPlaceForItsTrailer) {
  for (const Note::Type type : {Note::Type::arena, Note::Type::gift_slab, Note::Type::shared_slab})
    EXPECT_THROW(take(offer(create_shared_file("tiny", core::Mapping::kPage), type), 1), SerializationError);
}

TEST_F(Imports, RefusesLocationsOutsideItsArenas) {
  const Location start = offer(create_shared_file("arena", kMiB + core::page_size()));
  EXPECT_EQ(take(start, kMiB).size(), kMiB);
  for (const std::size_t size : {std::size_t{0}, kMiB + 1, ~std::size_t{0}})
    EXPECT_THROW(take(start, size), SerializationError) << size;
  EXPECT_THROW(take(start + 1, kMiB), SerializationError);
  EXPECT_THROW(take(start + 0xffffffff, 1), SerializationError);
}

TEST_F(Imports, RefusesLocationsOutsideItsSlabs) {
  const Slab slab(kPassed, nullptr);
  const Location start = offer(slab.file(), Note::Type::gift_slab);
  EXPECT_EQ(take(start, slab.capacity()).size(), slab.capacity());
  EXPECT_THROW(take(start, slab.capacity() + 1), SerializationError);
  EXPECT_THROW(take(start + 1, slab.capacity()), SerializationError);
  EXPECT_THROW(take(start + 1, ~std::size_t{0}), SerializationError);
  EXPECT_THROW(take(start + 0xffffffff, 0), SerializationError);
  EXPECT_THROW(take(2 * start, 1), SerializationError);
}

TEST_F(Imports, LocatesSharedViewsBeyondFourGiB) {
  const Slab slab(6144 * kMiB, nullptr);
  std::byte* view = slab.data() + 5120 * kMiB + 2;
  *view = std::byte{7};
  Exporter senders(peer);
  EXPECT_EQ(senders.locate(slab, Note::Type::shared_slab, view + 1), kInStream);
  EXPECT_EQ(*take(senders.locate(slab, Note::Type::shared_slab, view), 1).data(), *view);
}

TEST_F(Imports, RefusesUnexpectedNotes) {
  for (const Note::Type type :
       {Note::Type::rings, Note::Type::arena, Note::Type::shared_slab, Note::Type{99}}) {
    peer.send({type, 1});
    EXPECT_THROW(importer.read_notes(), SerializationError);
  }
}

}  // namespace
}  // namespace tensorcall::transport
