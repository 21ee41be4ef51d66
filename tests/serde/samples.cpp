#include "tests/serde/samples.h"

#include <limits>

namespace tensorcall::serde::test {
namespace {

// 256 to the power of `bytes`, or its negative.
Value power(std::size_t bytes, bool negative = false) {
  std::vector<std::byte> digits(bytes);
  digits.push_back(negative ? std::byte{0xff} : std::byte{1});
  return Value::big_integer(digits);
}

}  // namespace

Arguments plain_data() {
  using Int64 = std::numeric_limits<std::int64_t>;
  std::string every_byte;
  for (int i = 0; i != 256; ++i) every_byte += static_cast<char>(i);
  std::vector<Value> many;
  std::vector<Value::Entry> squares;
  for (int i = 0; i != 2500; ++i) {
    many.emplace_back(i);
    squares.emplace_back(std::to_string(i), i * i);
  }
  const Value shared = Value::list({1, "shared"});
  return {
      Value::list({Value(), true, false}),
      Value::list(
          {0, 255, 256, 65535, 65536, -1, INT32_MAX, INT32_MIN, INT32_MAX + 1L, Int64::min(), Int64::max()}),
      Value::list({std::numeric_limits<std::uint64_t>::max(), power(10), power(10, true), power(300)}),
      Value::list({0.1, -0.0, std::numeric_limits<double>::infinity(), std::complex(1.5, -2.0)}),
      Value::list({"", "naïve ☃ 😀", "\xed\xa0\x80", std::string(255, 'a'), std::string(256, 'b')}),
      Value::list({Bytes(), Bytes("a"), Bytes(every_byte), Bytes(repeated(every_byte, 300))}),
      Value::list({Value::bytearray({}), Value::bytearray(Bytes(every_byte)),
                   Value::bytearray(Bytes(repeated(every_byte, 20)))}),
      Value::list({Value::tuple({}), Value::tuple({1}), Value::tuple({1, 2}), Value::tuple({1, 2, 3}),
                   Value::tuple({1, 2, 3, 4})}),
      Value::list({Value::set({}), Value::set({1, "two"}), Value::frozenset({}), Value::frozenset({3, 4})}),
      Value::dict({{1, "one"}, {Value::tuple({1, "a"}), Value::list({})}, {Value(), Value::dict({})}}),
      Value::ordered_dict({{"b", 1}, {"a", Value::ordered_dict({})}}, {{"note", Value::list({7})}}),
      Value::list({shared, shared}),
      Value::list(many),
      Value::dict(squares),
  };
}

Value state_dict() {
  const Tensor weight = counting({20, 30});
  const Value metadata = Value::ordered_dict({{"", Value::dict({{"version", 1}})}});
  return Value::ordered_dict(
      {{"weight", weight},
       {"transposed", Tensor(counting({6}, DType::int16).buffer(), DType::int16, {2, 3}, {1, 2})},
       {"tied", weight},
       {"steps", counting({}, DType::int64)},
       {"empty", counting({0, 4})},
       {"scales", counting({5}, DType::float8_e4m3fn)}},
      {{"_metadata", metadata}});
}

}  // namespace tensorcall::serde::test
