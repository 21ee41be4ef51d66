// The ring through which shared memory carries a stream of bytes.
#include "transport/shm/ring.h"

#include <cstring>
#include <random>

#include "tests/transport/conformance.h"

namespace tensorcall::transport {
namespace {

using conformance::kMiB;
using conformance::noise;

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

}  // namespace
}  // namespace tensorcall::transport
