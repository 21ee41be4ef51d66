// A message of one row-major tensor, whose elements travel in the head if they are few.
#include "serde/pickle/lone_tensor.h"

#include "tests/serde/support.h"

namespace tensorcall::serde::test {
namespace {

using namespace std::string_literals;

std::string lone(const std::string& id) { return "\x80\x05"s + 'C' + char(id.size()) + id + "Q\x85."; }

TEST(LoneTensor, HasABufferOnlyIfItIsEmptyOrLarge) {
  for (std::size_t size = 0; size != 2 * kMostBytesInHead; ++size) {
    for (const bool checksums : {false, true}) {
      const Tensor tensor = counting({1, 1, 1, 1, 1, size}, DType::uint8);
      const Frame frame = encoded({tensor}, {.checksums = checksums});
      EXPECT_EQ(frame.buffer_count(), size == 0 || size > kMostBytesInHead ? 1 : 0) << size;
      const Tensor arrived = decoded(delivered(frame)).at(0).as<Tensor>();
      EXPECT_EQ(Value(arrived), Value(tensor));
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(arrived.data()) % Buffer::kAlignment, 0);
      EXPECT_TRUE(arrived.buffer().storage()->unique());
    }
  }
}

TEST(LoneTensor, KeepsItsBufferIfItIsGivenOrShared) {
  EXPECT_EQ(encoded({give(counting({2}))}).buffer_count(), 1);
  EXPECT_EQ(encoded({share(counting({2}))}).buffer_count(), 1);
}

TEST(LoneTensor, HasTheDocumentedBytes) {
  const float elements[] = {1, 2};
  EXPECT_EQ(stream_of(encoded({Tensor::view(elements, {2})})), lone("\0\0\x0b\1\2\0\0\x80\x3f\0\0\0\x40"s));
}

TEST(LoneTensor, RefusesElementsThatDoNotFitItsDescriptor) {
  const std::string two_floats = "\0\0\x0b\1\2"s;
  EXPECT_NO_THROW(unpickled(lone(two_floats + "12345678")));
  EXPECT_THAT([&] { unpickled(lone(two_floats + "1234567")); }, refuses("takes 8 bytes"));
  EXPECT_THAT([&] { unpickled(lone(two_floats + "123456789")); }, refuses("describes 8 bytes"));
  EXPECT_THAT([] { unpickled(lone("\1\0\x0b\1\2\0"s + "1234")); }, refuses("not dense"));
  EXPECT_THAT([] { unpickled(lone("\x80\x40\0\x0b\0"s + "1234")); }, refuses("unknown flags"));
}

TEST(LoneTensor, CountsAgainstTheLimits) {
  const Frame frame = encoded({counting({2})});
  EXPECT_THAT([&] { decoded(frame, {.max_tensors = 0}); }, refuses("max_tensors"));
  EXPECT_THAT([&] { decoded(frame, {.max_values = 0}); }, refuses("max_values"));
  EXPECT_THAT([&] { decoded(frame, {.max_metadata_bytes = 8}); }, refuses("max_metadata_bytes"));
}

}  // namespace
}  // namespace tensorcall::serde::test
