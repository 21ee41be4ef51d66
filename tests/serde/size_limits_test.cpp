// An encoder asks before it builds a message that is far larger than the values it was given.
#include "serde/size_limits.h"

#include "serde/bytes/byte_io.h"
#include "serde/codec.h"
#include "tests/serde/samples.h"

namespace tensorcall::serde::test {
namespace {

struct UpTo64MiB final : SizeLimits {
  void require(std::uint64_t /*head_bytes*/, std::uint64_t /*buffer_count*/,
               std::uint64_t total_bytes) const override {
    if (total_bytes > std::uint64_t{64} << 20) refuse("{} bytes are not allowed", total_bytes);
  }
};

Tensor repeated_byte(std::int64_t count) {
  static constexpr std::uint8_t kByte = 1;
  return Tensor::view(&kByte, {count}, {0});
}

std::uint64_t encoded_size(const Value& value, const EncodeOptions& options) {
  Preamble preamble;
  Frame frame;
  serde::encode({&value, 1}, options, preamble, frame);
  return frame.size();
}

TEST(SizeLimits, IsAskedAboutAllViewsBeforeAnyIsCopied) {
  const UpTo64MiB size_limits;
  std::vector<Value> views;
  // Together they overflow 64 bits.
  for (std::int64_t i = 0; i != 8; ++i) views.emplace_back(repeated_byte((std::int64_t{1} << 61) + i));
  for (const Mode mode : {Mode::pickle, Mode::tensor_zip}) {
    EXPECT_THAT([&] { encoded_size(Value::list(views), {.mode = mode, .size_limits = &size_limits}); },
                refuses("not allowed"));
  }
}

TEST(SizeLimits, StopsContainersThatMultiply) {
  const UpTo64MiB size_limits;
  Value value = std::string(200, 'x');
  for (int level = 0; level != 60; ++level) value = Value::tuple({value, value});
  EXPECT_THAT([&] { encoded_size(value, {.size_limits = &size_limits}); }, refuses("not allowed"));
}

TEST(SizeLimits, WithoutOneAViewMustStillFitInMemory) {
  EXPECT_THAT([&] { encoded_size(repeated_byte(std::int64_t{1} << 60), {}); },
              refuses("this process may have"));
}

TEST(SizeLimits, IsNotNeededForALongStringThatIsRepeated) {
  EXPECT_LT(encoded_size(Value::list(std::vector(100'000, Value(std::string(100'000, 'x')))), {}),
            1'000'000U);
}

}  // namespace
}  // namespace tensorcall::serde::test
