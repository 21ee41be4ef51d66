#include "cli/common/json.h"

#include <bit>
#include <cmath>

#include <fmt/format.h>

#include <tensorcall/convert.h>

namespace tensorcall::cli {
namespace {

// As a number, one that is not finite would be written as null.
Json json_of_real(double number) {
  return std::isfinite(number) ? Json(number) : Json(fmt::to_string(number));
}

double from_float16(std::uint16_t bits) noexcept {
  const int exponent = bits >> 10 & 31;
  const int fraction = bits & 1023;
  const double size = exponent == 31
                          ? (fraction != 0 ? NAN : INFINITY)
                          : std::ldexp(fraction + (exponent != 0 ? 1024 : 0), std::max(exponent, 1) - 25);
  return bits >> 15 != 0 ? -size : size;
}

Json element_of(const Tensor& tensor, std::int64_t offset) {
  const auto as = [&]<class T>(T /*type*/) { return static_cast<const T*>(tensor.data())[offset]; };
  switch (tensor.dtype()) {
    case DType::float64:
      return json_of_real(as(double()));
    case DType::float32:
      return json_of_real(as(float()));
    case DType::float16:
      return json_of_real(from_float16(as(std::uint16_t())));
    case DType::bfloat16:
      return json_of_real(std::bit_cast<float>(std::uint32_t{as(std::uint16_t())} << 16));
    case DType::boolean:
      return as(std::uint8_t()) != 0;
    case DType::int8:
      return as(std::int8_t());
    case DType::int16:
      return as(std::int16_t());
    case DType::int32:
      return as(std::int32_t());
    case DType::int64:
      return as(std::int64_t());
    case DType::uint8:
      return as(std::uint8_t());
    case DType::uint16:
      return as(std::uint16_t());
    case DType::uint32:
      return as(std::uint32_t());
    case DType::uint64:
      return as(std::uint64_t());
    default:
      throw SerializationError(fmt::format("JSON cannot hold a tensor of {}", to_string(tensor.dtype())),
                               true);
  }
}

Json elements_of(const Tensor& tensor, std::size_t axis = 0, std::int64_t offset = 0) {
  if (axis == tensor.shape().size()) return element_of(tensor, offset);
  Json items = Json::array();
  for (std::int64_t i = 0; i != tensor.shape()[axis]; ++i)
    items.push_back(elements_of(tensor, axis + 1, offset + i * tensor.strides()[axis]));
  return items;
}

}  // namespace

Json json_of(const Value& value) {
  using enum Value::Kind;
  switch (value.kind()) {
    case none:
      return nullptr;
    case boolean:
      return value.as<bool>();
    case integer:
      return value.as<std::int64_t>();
    case big_integer:
      return value.as<std::uint64_t>();
    case real:
      return json_of_real(value.as<double>());
    case text:
      return value.text();
    case bytes:
    case bytearray:
      return elements_of(Tensor::view(value.bytes().data(), DType::uint8, {value.bytes().size()}));
    case tensor:
      return elements_of(value.as<Tensor>());
    case list:
    case tuple:
    case set:
    case frozenset: {
      if (detail::ValueAccess::tag(value) == detail::Tag::pickled)
        throw SerializationError(fmt::format("JSON cannot hold a {}", value.items().front().text()));
      Json items = Json::array();
      for (const Value& item : value.items()) items.push_back(json_of(item));
      return items;
    }
    case dict:
    case ordered_dict: {
      Json entries = Json::object();
      for (const auto& [key, item] : value.entries())
        entries[key.kind() == text ? std::string(key.text()) : json_of(key).dump()] = json_of(item);
      return entries;
    }
    default:
      throw SerializationError(fmt::format("JSON cannot hold a {}", to_string(value.kind())));
  }
}

Value value_of(const Json& json) {
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_unsigned()) return json.get<std::uint64_t>();
  if (json.is_number_integer()) return json.get<std::int64_t>();
  if (json.is_number_float()) return json.get<double>();
  if (json.is_string()) return json.get<std::string>();
  if (json.is_null()) return {};
  std::vector<Value> items;
  std::vector<Value::Entry> entries;
  for (const auto& each : json.items())
    json.is_array() ? items.push_back(value_of(each.value()))
                    : void(entries.emplace_back(each.key(), value_of(each.value())));
  return json.is_array() ? Value::list(std::move(items)) : Value::dict(std::move(entries));
}

std::string line_of(const Json& json) { return json.dump(-1, ' ', true, Json::error_handler_t::replace); }

}  // namespace tensorcall::cli
