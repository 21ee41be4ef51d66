// Random values and random damage, from a fixed seed.
#include <array>
#include <bit>
#include <functional>
#include <sstream>

#include <rapidcheck.h>
#include <rapidcheck/detail/TestListenerAdapter.h>

#include "tests/serde/samples.h"

namespace tensorcall::serde::test {
namespace {

void check(int cases, const std::function<void()>& property) {
  rc::detail::TestParams parameters;
  parameters.seed = 20240229;
  parameters.maxSuccess = cases;
  rc::detail::TestListenerAdapter quiet;
  const auto result =
      rc::detail::checkProperty(rc::detail::toProperty([&] { property(); }), {}, parameters, quiet, {});
  std::ostringstream report;
  rc::detail::printResultMessage(result, report);
  EXPECT_TRUE(result.is<rc::detail::SuccessResult>()) << report.str();
}

// RC_ASSERT would print both sides of a comparison, which takes long to compile for a Value.
void require(bool holds) { RC_ASSERT(holds); }

// From 0 up to, and not including, `end`.
std::int64_t pick(std::size_t end) {
  return *rc::gen::resize(rc::kNominalSize,
                          rc::gen::inRange<std::int64_t>(0, static_cast<std::int64_t>(end)));
}

std::int64_t any_integer() { return *rc::gen::arbitrary<std::int64_t>(); }

std::string any_bytes() {
  std::string bytes;
  for (auto count = pick(20); count != 0; --count) bytes += static_cast<char>(pick(256));
  return pick(8) == 0 ? repeated(bytes, 400) : bytes;
}

std::string any_text() {
  const std::array<const char*, 5> letters = {"a", "\n", "é", "☃", "😀"};
  std::string text;
  for (auto count = pick(12); count != 0; --count) text += letters.at(pick(letters.size()));
  return text;
}

// Row-major, permuted, or with any strides at all.
Tensor any_tensor() {
  const auto dtype = static_cast<DType>(pick(static_cast<std::size_t>(DType::qint8)));
  Shape shape;
  for (auto rank = pick(5); rank != 0; --rank) shape.push_back(pick(12) == 0 ? 0 : 1 + pick(4));
  Tensor dense = counting(shape, dtype, pick(251));
  Shape strides = dense.strides();
  switch (shape.empty() ? 0 : pick(3)) {
    case 0:
      return dense;
    case 1: {
      const std::int64_t other = pick(shape.size());
      std::swap(shape[0], shape[other]);
      std::swap(strides[0], strides[other]);
      return {dense.buffer(), dtype, shape, strides};
    }
    default:
      for (std::int64_t& stride : strides) stride = pick(17) - 8;
      return {counting({100}, dtype).buffer(), dtype, shape, strides};
  }
}

Value any_value(int depth);

std::vector<Value> any_items(int depth) {
  std::vector<Value> items;
  for (auto count = pick(6); count != 0; --count) {
    items.push_back(!items.empty() && pick(6) == 0 ? Value(items.front()) : any_value(depth));
  }
  return items;
}

std::vector<Value::Entry> any_entries(int depth) {
  std::vector<Value::Entry> entries;
  for (Value& item : any_items(depth)) entries.emplace_back(any_value(0), std::move(item));
  return entries;
}

Value any_value(int depth) {
  using enum Value::Kind;
  // clang-format off
  switch (static_cast<Value::Kind>(pick(static_cast<std::size_t>(depth == 0 ? tensor : ordered_dict) + 1))) {
    case none: return {};
    case boolean: return pick(2) == 0;
    case integer: return any_integer();
    case big_integer: return Value::big_integer(Bytes(any_bytes()).buffer().bytes());
    case real: return std::bit_cast<double>(any_integer());
    case complex: return std::complex(static_cast<double>(any_integer()), 0.5);
    case text: return any_text();
    case bytes: return Bytes(any_bytes());
    case bytearray: return Value::bytearray(Bytes(any_bytes()));
    case tensor: return any_tensor();
    case list: return Value::list(any_items(depth - 1));
    case tuple: return Value::tuple(any_items(depth - 1));
    case set: return Value::set(any_items(depth - 1));
    case frozenset: return Value::frozenset(any_items(depth - 1));
    case dict: return Value::dict(any_entries(depth - 1));
    default: return Value::ordered_dict(any_entries(depth - 1), any_entries(0));
  }
  // clang-format on
}

void damage(std::span<std::byte> bytes) {
  for (auto count = 1 + pick(3); count != 0; --count) {
    // Another of the message's bytes is more likely to be an opcode than a random one.
    const std::byte other = pick(2) == 0 ? static_cast<std::byte>(pick(256)) : bytes[pick(bytes.size())];
    bytes[pick(bytes.size())] = other;
  }
}

// Whatever is accepted must be sound enough to be read in full and sent on.
void refuse_or_accept_soundly(const Frame& frame) {
  Arguments values;
  try {
    values = decoded(frame);
  } catch (const SerializationError&) {
    return;
  }
  require(round_trip(values) == values);
}

TEST(Property, AnyValuesRoundTrip) {
  check(400, [] {
    const Arguments values = any_items(3);
    require(round_trip(values, {.checksums = pick(2) == 0}) == values);
  });
}

TEST(Property, BothModesDeliverTheSameTensors) {
  check(300, [] {
    std::vector<Value::Entry> entries;
    for (auto count = pick(12); count != 0; --count) entries.emplace_back(any_text(), any_tensor());
    const Arguments values = {Value::ordered_dict(entries)};
    require(round_trip(values, {Mode::tensor_zip, pick(2) == 0}) == values);
    require(round_trip(values, {Mode::pickle}) == values);
  });
}

TEST(Property, ElementsArriveWhereTheirStridesSay) {
  check(300, [] {
    const Tensor sent = any_tensor();
    const auto arrived = round_trip({sent})[0].as<Tensor>();
    const auto element = [&](const Tensor& tensor, std::int64_t index) {
      const auto size = static_cast<std::int64_t>(element_size(tensor.dtype()));
      const auto* at = static_cast<const char*>(tensor.data());
      for (std::size_t axis = 0; axis != tensor.shape().size(); index /= tensor.shape()[axis++]) {
        at += index % tensor.shape()[axis] * tensor.strides()[axis] * size;
      }
      return std::string_view(at, size);
    };
    for (std::int64_t i = 0; i != sent.numel(); ++i) require(element(sent, i) == element(arrived, i));
  });
}

TEST(Property, ATruncatedPickleIsRefused) {
  check(200, [] {
    const std::string whole = stream_of(encoded(any_items(2), {Mode::pickle}));
    RC_ASSERT_THROWS_AS(unpickled(whole.substr(0, pick(whole.size()))), SerializationError);
  });
}

TEST(Property, ADamagedPickleIsRefusedOrSound) {
  check(2000, [] {
    Frame frame = delivered(encoded(any_items(1), {Mode::pickle}));
    damage(std::span(frame.head).subspan(sizeof(Preamble)));
    refuse_or_accept_soundly(frame);
  });
}

TEST(Property, ADamagedZipIsRefusedOrSound) {
  const Value small = Value::dict({{"a", counting({2, 3})},
                                   {"b", counting({1, 2, 1, 2})},
                                   {"c", counting({2}, DType::uint16)},
                                   {"d", counting({}, DType::uint16)}});
  check(4000, [&] {
    const Frame frame = delivered(encoded({small}));
    damage(frame.parts[0].buffer.bytes());
    refuse_or_accept_soundly(frame);
  });
}

}  // namespace
}  // namespace tensorcall::serde::test
