#include <limits>
#include <map>
#include <set>
#include <unordered_map>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <tensorcall/convert.h>
#include <tensorcall/message.h>

namespace {

struct Point {
  double x, y;
  bool operator==(const Point&) const = default;
};

}  // namespace

template <>
struct tensorcall::Converter<Point> {
  static Value to_value(const Point& p) { return Value::tuple({p.x, p.y}); }
  static Point from_value(Value value) {
    const auto [x, y] = std::move(value).as<std::pair<double, double>>();
    return {x, y};
  }
};

namespace tensorcall {
namespace {

// Whether `object` and `value` convert to each other.
template <class T>
bool converts(const T& object, const Value& value) {
  return Value::from(object) == value && value.as<T>() == object;
}

// The text of the TypeError.
template <class T>
std::string mismatch(const Value& value) {
  try {
    value.as<T>();
  } catch (const TypeError& error) {
    return error.what();
  }
  return "none";
}

bool can_be_given(Tensor&& tensor) { return give(std::move(tensor)).buffer().storage()->offered(); }

TEST(Convert, Scalars) {
  enum class Colour : std::uint8_t { red = 3 };
  EXPECT_TRUE(converts(true, true));
  EXPECT_TRUE(converts(std::int8_t{-128}, -128));
  EXPECT_TRUE(converts(std::numeric_limits<std::int64_t>::min(), std::numeric_limits<std::int64_t>::min()));
  EXPECT_TRUE(converts(std::numeric_limits<std::uint64_t>::max(), std::numeric_limits<std::uint64_t>::max()));
  EXPECT_TRUE(converts(0.5F, 0.5));
  EXPECT_TRUE(converts(std::complex(1.0F, 2.0F), std::complex(1.0, 2.0)));
  EXPECT_TRUE(converts(Colour::red, 3));
  EXPECT_TRUE(converts(std::string("text"), "text"));
  EXPECT_TRUE(converts(Bytes("bytes"), Bytes("bytes")));
  EXPECT_EQ(Value::from("literal"), Value::from(std::string_view("literal")));
}

TEST(Convert, Containers) {
  EXPECT_TRUE(converts(std::optional<int>(), Value()));
  EXPECT_TRUE(converts(std::optional(1), 1));
  EXPECT_TRUE(converts(std::vector{true, false}, Value::list({true, false})));
  EXPECT_TRUE(converts(std::array{1, 2}, Value::list({1, 2})));
  EXPECT_TRUE(converts(Shape{2, 3}, Value::list({2, 3})));
  EXPECT_TRUE(converts(std::tuple(1, std::string("a"), 2.0), Value::tuple({1, "a", 2.0})));
  EXPECT_TRUE(converts(std::set{1, 2}, Value::set({1, 2})));
  EXPECT_TRUE(converts(std::unordered_map<int, bool>{{1, true}}, Value::dict({{1, true}})));
  EXPECT_EQ(Value::from(std::vector{true}), Value::list({true}));
}

TEST(Convert, KeysBecomeWhatPythonCanHash) {
  EXPECT_TRUE(
      converts(std::map<std::vector<int>, int>{{{1, 2}, 3}}, Value::dict({{Value::tuple({1, 2}), 3}})));
}

TEST(Convert, AUsersTypeWorksInsideContainers) {
  EXPECT_TRUE(converts(std::vector{Point{1, 2}}, Value::list({Value::tuple({1.0, 2.0})})));
}

TEST(Convert, IntegersAreRangeChecked) {
  constexpr auto kAboveInt64 = std::uint64_t{1} << 63;
  EXPECT_EQ(mismatch<std::uint8_t>(256), "expected an integer from 0 to 255, found the integer 256");
  EXPECT_THROW(Value(-1).as<std::uint64_t>(), TypeError);
  EXPECT_THROW(Value(kAboveInt64).as<std::int64_t>(), TypeError);
  EXPECT_THROW(Value::big_integer(std::vector(9, std::byte{1})).as<std::uint64_t>(), TypeError);
}

TEST(Convert, NumbersWidenButNeverNarrow) {
  EXPECT_EQ(Value(3).as<double>(), 3.0);
  EXPECT_EQ(Value(std::uint64_t{1} << 63).as<double>(), 0x1p63);
  EXPECT_EQ(Value(3).as<std::complex<double>>(), std::complex(3.0, 0.0));
  EXPECT_THROW(Value::big_integer(std::vector(200, std::byte{1})).as<double>(), TypeError);
  EXPECT_EQ(mismatch<int>(2.5), "expected an integer, found the float 2.5");
  EXPECT_EQ(mismatch<bool>(1), "expected a bool, found the integer 1");
}

TEST(Convert, TextAndBytesAreDistinct) {
  EXPECT_EQ(mismatch<std::string>(Bytes("a")), "expected text, found bytes");
  EXPECT_EQ(mismatch<Bytes>("a"), "expected bytes, found the text \"a\"");
}

TEST(Convert, AMismatchSaysWhereItIs) {
  using Paths = std::map<std::string, std::vector<Point>>;
  EXPECT_EQ(
      mismatch<Paths>(Value::dict({{"home", Value::list({Value::tuple({1, 2}), Value::tuple({1, {}})})}})),
      "at [\"home\"][1][1]: expected a number, found None");
  EXPECT_EQ(mismatch<Paths>(Value::dict({{1, Value::list({})}})),
            "at <key>: expected text, found the integer 1");
  EXPECT_EQ(mismatch<Point>(Value::list({1})),
            "expected a tuple or list of length 2, found a list of length 1");
}

TEST(Convert, MovingOutOfAValueThatIsNotSharedLeavesTheOnlyHandle) {
  using Nested = std::map<int, std::vector<Tensor>>;
  Nested nested;
  nested[0].push_back(Tensor::empty({1}, DType::uint8));
  Value value = Value::from(std::move(nested));
  EXPECT_TRUE(can_be_given(std::move(std::move(value).as<Nested>()[0][0])));
}

TEST(Convert, MovingOutOfASharedValueLeavesTheOtherCopyWhole) {
  const Value kept = Value::list({Tensor::empty({1}, DType::uint8)});
  EXPECT_FALSE(can_be_given(std::move(Value(kept).as<std::vector<Tensor>>()[0])));
  EXPECT_EQ(kept.items()[0].as<Tensor>().numel(), 1);
}

TEST(Convert, AMessageIsItsPayloadUnlessItHasTensors) {
  const Tensor tensor = Tensor::from<int>({1}, {});
  EXPECT_EQ(Value::from(Message{Bytes("a")}), Bytes("a"));
  EXPECT_EQ(Value(Bytes("a")).as<Message>().payload, Bytes("a"));
  const Value both = Value::from(Message{Bytes("a"), {tensor}});
  EXPECT_EQ(both, Value::tuple({Bytes("a"), Value::list({tensor})}));
  EXPECT_EQ(both.as<Message>().tensors.at(0).data(), tensor.data());
}

}  // namespace
}  // namespace tensorcall
