#include <limits>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <tensorcall/convert.h>

namespace tensorcall {
namespace {

Value from_digits(std::string_view digits) { return Value::big_integer(std::as_bytes(std::span(digits))); }

TEST(Value, TakesItsKindFromTheCppType) {
  using enum Value::Kind;
  EXPECT_EQ(Value().kind(), none);
  EXPECT_EQ(Value(true).kind(), boolean);
  EXPECT_EQ(Value(std::uint8_t{1}).kind(), integer);
  EXPECT_EQ(Value(std::numeric_limits<std::uint64_t>::max()).kind(), big_integer);
  EXPECT_EQ(Value(1.0F).kind(), real);
  EXPECT_EQ(Value(std::complex(1.0F, 2.0F)).kind(), complex);
  EXPECT_EQ(Value("text").kind(), text);
  EXPECT_EQ(Value(Bytes("bytes")).kind(), bytes);
  EXPECT_EQ(Value(Tensor()).kind(), tensor);
}

TEST(Value, OwnsTextOfAnyLength) {
  for (std::size_t size = 0; size != 40; ++size) {
    Value value = std::string(size, 'x');
    const Value copy = value;
    value = {};
    EXPECT_EQ(copy.text(), std::string(size, 'x'));
  }
}

TEST(Value, CopiesShareTheirContents) {
  const Value list = Value::list({1, 2});
  EXPECT_EQ(Value(list).items().data(), list.items().data());
}

TEST(Value, IsNoneOnceMovedFrom) {
  Value value = Value::list({1});
  const Value taken = std::move(value);
  EXPECT_TRUE(value.is_none());  // NOLINT(bugprone-use-after-move)
}

TEST(Value, CanBeAssignedOneOfItsOwnItems) {
  Value value = Value::list({Value::list({"a text too long to be held inline"})});
  value = value.items()[0];
  EXPECT_EQ(value.items()[0].text(), "a text too long to be held inline");
}

TEST(Value, EachIntegerHasOneRepresentation) {
  using namespace std::string_view_literals;
  EXPECT_EQ(from_digits(""), 0);
  EXPECT_EQ(from_digits("\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff"), -1);
  EXPECT_EQ(from_digits("\xff\0\0\0\0\0\0\0\0\0"sv), 255);
  EXPECT_EQ(from_digits("\xff\xff\xff\xff\xff\xff\xff\xff\0\0"sv), std::numeric_limits<std::uint64_t>::max());
}

TEST(Value, EqualityNeedsTheSameKind) {
  EXPECT_NE(Value(1), Value(true));
  EXPECT_NE(Value(1), Value(1.0));
  EXPECT_NE(Value("a"), Value(Bytes("a")));
  EXPECT_NE(Value::list({1}), Value::tuple({1}));
  EXPECT_EQ(Value(std::numeric_limits<double>::quiet_NaN()), std::numeric_limits<double>::quiet_NaN());
}

TEST(Value, OrderMattersWhereItDoesInPython) {
  EXPECT_NE(Value::list({1, 2}), Value::list({2, 1}));
  EXPECT_EQ(Value::set({1, 2}), Value::set({2, 1}));
  EXPECT_EQ(Value::dict({{1, 1}, {2, 2}}), Value::dict({{2, 2}, {1, 1}}));
  EXPECT_NE(Value::dict({{1, 1}, {2, 2}}), Value::dict({{2, 1}, {1, 2}}));
  EXPECT_NE(Value::ordered_dict({{1, 1}, {2, 2}}), Value::ordered_dict({{2, 2}, {1, 1}}));
  EXPECT_NE(Value::ordered_dict({}), Value::ordered_dict({}, {{"_metadata", 1}}));
}

TEST(Value, TensorsAreEqualByTheirElements) {
  const Value matrix = Tensor::from<int>({1, 2, 3, 4}, {2, 2});
  const Tensor columns = Tensor::from<int>({1, 3, 2, 4}, {2, 2});
  EXPECT_EQ(matrix, Tensor(columns.buffer(), DType::int32, {2, 2}, {1, 2}));
  EXPECT_NE(matrix, columns);
  EXPECT_NE(matrix, Tensor::from<int>({1, 2, 3, 4}, {4}));
  EXPECT_NE(matrix, Tensor::from<unsigned>({1, 2, 3, 4}, {2, 2}));
}

TEST(Value, FindsAKeyOfAnyKind) {
  const Value dict = Value::dict({{"a", 1}, {Value::tuple({1, 2}), 2}, {"a", 3}});
  EXPECT_EQ(*dict.find(Value::tuple({1, 2})), 2);
  EXPECT_EQ(*dict.find("a"), 3);
  EXPECT_EQ(dict.find("b"), nullptr);
}

TEST(Value, LookingInsideAnotherKindIsATypeError) {
  EXPECT_THROW(Value(1).text(), TypeError);
  EXPECT_THROW(Value("a").bytes(), TypeError);
  EXPECT_THROW(Value::dict({}).items(), TypeError);
  EXPECT_THROW(Value::list({}).entries(), TypeError);
}

TEST(Bytes, CopiesUnlessItIsAView) {
  const std::string source = "abc";
  EXPECT_NE(static_cast<const void*>(Bytes(source).data()), source.data());
  EXPECT_EQ(static_cast<const void*>(Bytes::view(source).data()), source.data());
  EXPECT_EQ(Bytes(source), Bytes::view(source));
  EXPECT_THROW(Bytes(Buffer::view(source.data(), 3, {Device::Type::cuda})), UsageError);
}

}  // namespace
}  // namespace tensorcall
