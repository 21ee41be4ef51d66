#include "serde/file/numpy.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <complex>
#include <limits>
#include <map>
#include <string>
#include <vector>

#include <tensorcall/convert.h>

#include "serde/torch/symbols.h"

namespace tensorcall::serde::file::numpy {
namespace {

using Access = detail::ValueAccess;
using Kind = Value::Kind;

constexpr std::pair<DType, std::string_view> kDescrs[] = {
    {DType::boolean, "|b1"},   {DType::uint8, "|u1"},      {DType::int8, "|i1"},    {DType::uint16, "<u2"},
    {DType::int16, "<i2"},     {DType::uint32, "<u4"},     {DType::int32, "<i4"},   {DType::uint64, "<u8"},
    {DType::int64, "<i8"},     {DType::float16, "<f2"},    {DType::float32, "<f4"}, {DType::float64, "<f8"},
    {DType::complex64, "<c8"}, {DType::complex128, "<c16"}};

// In either byte order.
std::optional<DType> dtype_of_descr(const Value& descr) {
  if (descr.kind() != Kind::text || descr.text().empty()) return std::nullopt;
  for (const auto& [dtype, known] : kDescrs) {
    if (descr.text().substr(1) == known.substr(1)) return dtype;
  }
  return std::nullopt;
}

std::uint64_t times(const Shape& shape, std::uint64_t item_size) {
  Shape extents = shape;
  extents.push_back(static_cast<std::int64_t>(item_size));
  return detail::byte_size(extents, DType::uint8);
}

std::uint64_t item_size(const Value& descr);

// Of (descr) or (descr, shape).
std::uint64_t field_size(std::span<const Value> type) {
  if (type.empty() || type.size() > 2) refuse("it has a malformed NumPy dtype");
  const std::uint64_t size = times(type.size() == 2 ? dims_of(type[1]) : Shape(), item_size(type[0]));
  if (!std::in_range<std::int32_t>(size)) refuse("it has a NumPy dtype of {} bytes", size);
  return size;
}

std::uint64_t item_size(const Value& descr) {
  if (descr.kind() != Kind::text) {
    std::uint64_t size = 0;
    for (const Value& field : descr.items())
      size += field_size(field.items().subspan(!field.items().empty()));
    return size;
  }
  const std::string_view text = descr.text();
  std::uint32_t count = 0;
  if (text.size() < 3 || std::from_chars(&text[2], text.data() + text.size(), count).ec != std::errc())
    refuse("it has the unknown NumPy dtype '{}'", printable(text));
  check_code(text.substr(1));
  return std::uint64_t{count} * (text[1] == 'U' ? 4 : 1);
}

void check_size(const Value& descr, const Shape& shape, std::uint64_t size) {
  const std::uint64_t needed = times(shape, item_size(descr));
  if (size != needed) refuse("it has a NumPy array of {} bytes whose elements take {}", size, needed);
}

// `fields` maps each name to (dtype, offset). The gaps between them become fields without a name.
Value record_descr(const Value& names, const Value& fields, std::uint64_t size) {
  std::map<std::string_view, std::span<const Value>> by_name;
  for (const auto& [name, field] : fields.entries()) by_name[name.text()] = field.items();
  std::vector<Value> descr;
  std::uint64_t end = 0;
  const auto pad_to = [&](std::uint64_t offset) {
    if (offset < end) refuse("it has a NumPy record whose fields overlap or are out of order");
    if (offset > end) descr.push_back(Value::tuple({"", fmt::format("|V{}", offset - end)}));
    end = offset;
  };
  for (const Value& name : names.items()) {
    // Taken out, so that no field is measured twice.
    const auto found = by_name.extract(name.text());
    if (!found || found.mapped().size() < 2) refuse("it has a malformed NumPy dtype");
    const std::span<const Value> field = found.mapped();
    pad_to(field[1].as<std::uint32_t>());
    const std::span<const Value> type = field[0].kind() == Kind::tuple ? field[0].items() : field.first(1);
    end += field_size(type);
    std::vector<Value> items = {field.size() > 2 ? Value::tuple({field[2], name}) : name};  // with a title
    items.insert(items.end(), type.begin(), type.end());
    descr.push_back(Value::tuple(std::move(items)));
  }
  pad_to(size);
  return Value::list(std::move(descr));
}

// `metadata` is (dict, (unit, multiple, 1, 1)).
std::string time_unit(const Value& metadata) {
  const auto outer = metadata.items();
  if (outer.size() != 2 || outer[1].items().size() < 2) refuse("it has a malformed NumPy dtype");
  const std::string unit = printable(chars_of(outer[1].items()[0].bytes()));
  return unit == "generic" ? "" : fmt::format("[{}{}]", outer[1].items()[1].as<std::int32_t>(), unit);
}

Shape strides_of(const Shape& shape, const Shape& axes, std::int64_t step) {
  Shape sorted = axes;
  std::ranges::sort(sorted);
  bool valid = axes.size() == shape.size();
  for (std::size_t i = 0; i != sorted.size(); ++i) valid &= std::cmp_equal(sorted[i], i);
  if (!valid) refuse("it has a NumPy array whose axes are in no order");
  Shape strides = shape;
  for (std::size_t i = axes.size(); i-- != 0;) strides[axes[i]] = std::exchange(step, step * shape[axes[i]]);
  return strides;
}

Value tagged(const Value& descr, const Shape& shape, const Buffer& bytes, bool is_scalar) {
  return Access::tagged(detail::Tag::numpy_array,
                        {descr, Value::tuple({shape.begin(), shape.end()}),
                         make_tensor(bytes, DType::uint8, {bytes.size()}, {}, detail::kNumpy), is_scalar});
}

Value make(const Value& descr, const Shape& shape, const Shape& axes, ByteSpan data, bool is_scalar) {
  check_size(descr, shape, data.size());
  const std::optional<DType> dtype = dtype_of_descr(descr);
  if (!dtype) {
    // Each element is a row of bytes, which the clone puts in row-major order.
    const auto size = static_cast<std::int64_t>(item_size(descr));
    Shape rows = shape;
    Shape strides = strides_of(shape, axes, size);
    rows.push_back(size);
    strides.push_back(1);
    return tagged(descr, shape, Tensor::view(data.data(), DType::uint8, rows, strides).clone().buffer(),
                  is_scalar);
  }
  Buffer copy = Buffer::copy_of(data);
  if (descr.text()[0] == '>') {
    const std::size_t number = element_size(*dtype) / (descr.text()[1] == 'c' ? 2 : 1);
    for (std::size_t at = 0; at != copy.size(); at += number)
      std::ranges::reverse(copy.bytes().subspan(at, number));
  }
  const std::uint8_t traits = detail::kNumpy | (is_scalar ? detail::kScalar : 0);
  return make_tensor(std::move(copy), *dtype, shape, strides_of(shape, axes, 1), traits);
}

double from_half(std::uint16_t bits) {
  const int exponent = bits >> 10 & 0x1f;
  const int fraction = bits & 0x3ff;
  double number = exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(fraction + 0x400, exponent - 25);
  if (exponent == 0x1f) number = fraction == 0 ? std::numeric_limits<double>::infinity() : std::nan("");
  return bits >= 0x8000 ? -number : number;
}

std::string from_utf32(ByteSpan data) {
  std::string text;
  for (Cursor input(data); !input.at_end();) {
    const auto code = input.read<std::uint32_t>();
    int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    constexpr std::uint8_t kLead[] = {0, 0xc0, 0xe0, 0xf0};
    text += static_cast<char>(kLead[more] | code >> 6 * more);
    while (more-- != 0) text += static_cast<char>(0x80 | (code >> 6 * more & 0x3f));
  }
  return text;
}

std::string_view unpadded(std::string_view text) { return text.substr(0, text.find_last_not_of('\0') + 1); }

}  // namespace

std::string_view descr_of(DType dtype) noexcept {
  const auto* found = std::ranges::find(kDescrs, dtype, &std::pair<DType, std::string_view>::first);
  return found == std::end(kDescrs) ? "" : found->second;
}

void check_code(std::string_view code) {
  if (code.starts_with('O'))
    refuse("it has a NumPy array of Python objects, which only running code can load");
  if (code.empty() || std::string_view("biufcmMSUV").find(code[0]) == std::string_view::npos)
    refuse("it has the unknown NumPy dtype '{}'", printable(code));
}

// The state is (version, byte order, subarray, names, fields, size, alignment, flags), and then any metadata.
Value build_dtype(std::string_view code, const Value& state) {
  const auto items = state.items();
  if (items.size() < 8) refuse("it has a malformed NumPy dtype");
  if (!items[2].is_none()) return items[2];
  if (!items[3].is_none()) return record_descr(items[3], items[4], items[5].as<std::uint32_t>());
  const bool is_time = (code.starts_with('M') || code.starts_with('m')) && items.size() > 8;
  return fmt::format("{}{}{}", printable(items[1].text()), printable(code),
                     is_time ? time_unit(items[8]) : "");
}

Value array(const Value& descr, const Shape& shape, const Shape& axes, ByteSpan data) {
  return make(descr, shape, axes, data, false);
}

Value scalar(const Value& descr, ByteSpan data) { return make(descr, {}, {}, data, true); }

Value opaque_array(const Value& descr, const Shape& shape, const Value& bytes) {
  const auto tensor = bytes.as<Tensor>();
  check_size(descr, shape, tensor.buffer().size());
  return tagged(descr, shape, tensor.buffer(), false);
}

std::optional<Value> plain(const Value& descr, ByteSpan data) {
  if (descr.kind() != Kind::text) return std::nullopt;
  if (descr.text().starts_with("<U")) return unpadded(from_utf32(data));
  if (descr.text().starts_with("|S")) return Bytes(unpadded(chars_of(data)));
  Cursor input(data);
  // clang-format off
  switch (dtype_of_descr(descr).value_or(DType::bits8)) {
    case DType::boolean: return input.read<std::uint8_t>() != 0;
    case DType::uint8: return input.read<std::uint8_t>();
    case DType::int8: return input.read<std::int8_t>();
    case DType::uint16: return input.read<std::uint16_t>();
    case DType::int16: return input.read<std::int16_t>();
    case DType::uint32: return input.read<std::uint32_t>();
    case DType::int32: return input.read<std::int32_t>();
    case DType::uint64: return input.read<std::uint64_t>();
    case DType::int64: return input.read<std::int64_t>();
    case DType::float16: return from_half(input.read<std::uint16_t>());
    case DType::float32: return input.read<float>();
    case DType::float64: return input.read<double>();
    case DType::complex64: return input.read<std::complex<float>>();
    case DType::complex128: return input.read<std::complex<double>>();
    default: return std::nullopt;
  }
  // clang-format on
}

}  // namespace tensorcall::serde::file::numpy
