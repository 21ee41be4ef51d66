#include "core/values/stacking.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include <fmt/core.h>

#include <tensorcall/convert.h>

#include "core/device/device_parts.h"
#include "core/values/own_views.h"
#include "core/values/strided.h"
#include "core/values/tags.h"

namespace tensorcall::core {
namespace {

using detail::Tag;
using detail::TensorBody;
using detail::ValueAccess;

// The functions here recurse no deeper than the decoder, or the converter, has let a value nest.

bool is_sequence(const Value& value) noexcept {
  return value.kind() == Value::Kind::list || value.kind() == Value::Kind::tuple;
}
bool is_mapping(const Value& value) noexcept { return value.kind() >= Value::Kind::dict; }

std::size_t child_count(const Value& value) {
  return is_sequence(value) ? value.items().size() : is_mapping(value) ? value.entries().size() : 0;
}

const Value& child_of(const Value& container, std::size_t index) {
  return is_sequence(container) ? container.items()[index] : container.entries()[index].second;
}

// The same container, with what `child` returns for each index.
template <class Child>
Value with_children(const Value& container, Child child) {
  if (is_sequence(container)) {
    std::vector<Value> items(child_count(container));
    for (std::size_t i = 0; i != items.size(); ++i) items[i] = child(i);
    return container.kind() == Value::Kind::list
               ? Value::list(std::move(items))
               : ValueAccess::tagged(ValueAccess::tag(container), std::move(items));
  }
  std::vector<Value::Entry> entries;
  for (const auto& [key, item] : container.entries()) entries.emplace_back(key, child(entries.size()));
  if (container.kind() == Value::Kind::dict) return Value::dict(std::move(entries));
  return Value::ordered_dict(std::move(entries),
                             {container.attributes().begin(), container.attributes().end()});
}

// Such a tensor travels as its parts.
bool is_composite_tensor(const Value& value) noexcept {
  const Tag tag = ValueAccess::tag(value);
  return tag == Tag::sparse || tag == Tag::quantized || tag == Tag::numpy_array;
}

bool holds_tensor(const Value& value) {
  for (std::size_t i = 0; i != child_count(value); ++i) {
    if (holds_tensor(child_of(value, i))) return true;
  }
  return value.kind() == Value::Kind::tensor || is_composite_tensor(value);
}

// One that is on its way to a GPU may be waiting on the host.
Device destination_of(const TensorBody& tensor) noexcept {
  const InTransit* transit = InTransit::of(tensor.buffer);
  return transit != nullptr ? transit->destination() : tensor.buffer.device();
}

Value make_tensor(Buffer memory, DType dtype, std::span<const std::int64_t> shape,
                  std::span<const std::int64_t> strides, unsigned traits) {
  return ValueAccess::make(Value::Kind::tensor,
                           detail::make_ref<const TensorBody>(std::move(memory), dtype, shape, strides,
                                                              static_cast<std::uint8_t>(traits)));
}

Buffer stack_on_host(std::span<const Value> tensors) {
  const std::size_t size = ValueAccess::tensor(tensors[0]).nbytes;
  Buffer memory = Buffer::allocate(size * tensors.size());
  for (std::size_t i = 0; size != 0 && i != tensors.size(); ++i) {
    const TensorBody& row = ValueAccess::tensor(tensors[i]);
    row.layout == detail::Layout::contiguous ? void(std::memcpy(memory.data() + i * size, row.data, size))
                                             : Runs(row).gather(memory.data() + i * size);
  }
  return memory;
}

Value stack_tensors(std::span<const Value> tensors, const StackOnDevice* on_device) {
  const TensorBody& first = ValueAccess::tensor(tensors[0]);
  const bool is_on_host = destination_of(first).is_cpu();
  if (!is_on_host && on_device == nullptr)
    return ValueAccess::tagged(Tag::stack, {tensors.begin(), tensors.end()});
  Shape shape{tensors.size()};
  shape.append(first.shape);
  return make_tensor(is_on_host ? stack_on_host(tensors) : (*on_device)(tensors), first.dtype, shape, {},
                     first.traits & ~(detail::kScalar | detail::kParameter));
}

[[noreturn]] void throw_wrong_rows(const std::string& found, std::size_t rows) {
  throw SerializationError(
      fmt::format("it has {}, but needs one row for each of the batch's {} calls", found, rows));
}

Value row_of_tensor(const TensorBody& whole, std::size_t row, std::size_t rows) {
  if (whole.shape.empty()) throw_wrong_rows("a tensor with no dimension", rows);
  if (std::cmp_not_equal(whole.shape[0], rows))
    throw_wrong_rows(fmt::format("a tensor of {} rows", whole.shape[0]), rows);
  const auto shape = std::span<const std::int64_t>(whole.shape).subspan(1);
  const auto strides = std::span<const std::int64_t>(whole.strides).subspan(1);
  Buffer memory = whole.buffer;
  if (whole.numel != 0) {
    const std::int64_t step = whole.strides[0] * static_cast<std::int64_t>(whole.nbytes / whole.numel);
    const std::size_t pitch = std::abs(step);
    memory = memory.slice((step < 0 ? rows - 1 - row : row) * pitch, memory.size() - (rows - 1) * pitch);
  }
  // No single row can be given away.
  if (memory.storage() != nullptr) memory.storage()->take_offer();
  const bool is_scalar = shape.empty() && (whole.traits & detail::kNumpy) != 0;
  return make_tensor(std::move(memory), whole.dtype, shape, strides,
                     (whole.traits & ~detail::kParameter) | (is_scalar ? detail::kScalar : 0));
}

// A list with no tensor in it is a column, as `tolist` makes one, unless it is part of another type.
Value row_of(const Value& value, std::size_t row, std::size_t rows, bool is_part) {
  if (value.kind() == Value::Kind::tensor) return row_of_tensor(ValueAccess::tensor(value), row, rows);
  if (is_composite_tensor(value)) throw_wrong_rows("a tensor that is not a dense one of numbers", rows);
  if (!is_sequence(value) && !is_mapping(value)) return value;
  if (value.kind() == Value::Kind::list && !is_part && !holds_tensor(value)) {
    if (child_count(value) != rows)
      throw_wrong_rows(fmt::format("a list of {} items", child_count(value)), rows);
    return child_of(value, row);
  }
  if (value.kind() == Value::Kind::list && !is_part && rows > 1 && child_count(value) == rows) {
    throw SerializationError(
        "it has a list of tensors as long as the batch, which could be one for each call or several "
        "results. Stack the former into one tensor, and return the latter as a tuple");
  }
  is_part = is_part || ValueAccess::tag(value) != Tag::none;
  return with_children(value, [&](std::size_t i) { return row_of(child_of(value, i), row, rows, is_part); });
}

}  // namespace

bool has_rows(const Value& argument) {
  if (is_composite_tensor(argument))
    throw WrongArgumentsError("it is batched, and only dense tensors and arrays of numbers can be stacked");
  bool has_some = argument.kind() == Value::Kind::tensor;
  for (std::size_t i = 0; i != child_count(argument); ++i)
    has_some = has_rows(child_of(argument, i)) || has_some;
  return has_some;
}

bool have_same_form(const Value& one, const Value& other) {
  if (one.kind() != other.kind()) return false;
  if (one.kind() == Value::Kind::tensor) {
    const TensorBody& a = ValueAccess::tensor(one);
    const TensorBody& b = ValueAccess::tensor(other);
    return a.dtype == b.dtype && a.traits == b.traits && std::ranges::equal(a.shape, b.shape) &&
           destination_of(a) == destination_of(b);
  }
  if (one.kind() == Value::Kind::real)
    return std::bit_cast<std::uint64_t>(one.as<double>()) == std::bit_cast<std::uint64_t>(other.as<double>());
  if (!is_sequence(one) && !is_mapping(one)) return one == other;
  if (child_count(one) != child_count(other) || ValueAccess::tag(one) != ValueAccess::tag(other))
    return false;
  for (std::size_t i = 0; i != child_count(one); ++i) {
    if (is_mapping(one) && one.entries()[i].first != other.entries()[i].first) return false;
    if (!have_same_form(child_of(one, i), child_of(other, i))) return false;
  }
  return !is_mapping(one) || std::ranges::equal(one.attributes(), other.attributes());
}

Value stack(std::span<const Value> values, const StackOnDevice* on_device) {
  const Value& first = values[0];
  if (first.kind() == Value::Kind::tensor) return stack_tensors(values, on_device);
  if (!holds_tensor(first)) return first;
  std::vector<Value> column(values.size());
  return with_children(first, [&](std::size_t i) {
    std::ranges::transform(values, column.begin(), [&](const Value& each) { return child_of(each, i); });
    return stack(column, on_device);
  });
}

std::vector<Value> split(const Value& result, std::size_t rows) {
  std::vector<Value> values(rows);
  for (std::size_t row = 0; row != rows; ++row) values[row] = row_of(result, row, rows, false);
  return values;
}

Value with_stable_tensors(const Value& result) {
  if (!holds_tensor(result)) return result;
  if (result.kind() != Value::Kind::tensor)
    return with_children(result, [&](std::size_t i) { return with_stable_tensors(child_of(result, i)); });
  const TensorBody& tensor = ValueAccess::tensor(result);
  if (!tensor.buffer.device().is_cpu() || (!may_change(tensor.buffer) && !tensor.buffer.is_view()))
    return result;
  Buffer copy = stack_on_host({&result, 1});
  if (copy.storage() != nullptr) copy.storage()->mark_stable();
  return make_tensor(std::move(copy), tensor.dtype, tensor.shape, {}, tensor.traits);
}

}  // namespace tensorcall::core
