#include "serde/file/rebuild.h"

#include <tensorcall/convert.h>

#include "serde/file/annotation.h"
#include "serde/torch/dense_tensor.h"
#include "serde/torch/names.h"
#include "serde/torch/symbols.h"

namespace tensorcall::serde::file {
namespace {

using Access = detail::ValueAccess;
using detail::Tag;
using Kind = Value::Kind;
using Name = Symbol::Name;

// No function here takes more.
constexpr std::size_t kMostArguments = 8;

Value& tensor_in(Slot& slot) {
  expect_torch(slot.data().kind() == Kind::tensor);
  return slot.value;
}

std::uint8_t gradient_trait(Slot& requires_grad) {
  return requires_grad.data().as<bool>() ? detail::kRequiresGrad : 0;
}

void negate(std::span<std::byte> elements, DType dtype) {
  const std::size_t size = element_size(dtype) / (is_complex(dtype) ? 2 : 1);
  const bool is_integer = dtype >= DType::uint8 && dtype <= DType::int64;
  if (!is_integer && !is_complex(dtype) && (dtype < DType::float16 || dtype > DType::float64))
    refuse("it has a negated view of {}", to_string(dtype));
  for (; elements.size() >= size; elements = elements.subspan(size)) {
    std::uint64_t bits = 0;
    std::memcpy(&bits, elements.data(), size);
    bits = is_integer ? -bits : bits ^ std::uint64_t{1} << (8 * size - 1);
    std::memcpy(elements.data(), &bits, size);
  }
}

Value with_attributes(const Value& tensor, Slot& state) {
  expect_torch(state.data().kind() == Kind::dict);
  return with_annotation(tensor, {.attributes = state.value});
}

}  // namespace

bool Rebuilder::knows(Symbol function) noexcept {
  return function.name == Name::rebuild_tensor_v2 || function.name == Name::rebuild_tensor_v3 ||
         (function.name >= Name::rebuild_tensor && function.name <= Name::rebuild_from_type);
}

Value Rebuilder::call(Symbol function, std::span<Slot> arguments) {
  const std::size_t count = arguments.size();
  switch (function.name) {
    case Name::rebuild_tensor:
    case Name::rebuild_tensor_v2:
    case Name::rebuild_tensor_v3:
      return dense(function.name, arguments);
    case Name::rebuild_qtensor:
      return quantized(arguments);
    case Name::rebuild_sparse_tensor:
      return sparse(arguments);
    case Name::rebuild_parameter: {  // (tensor, requires_grad, hooks), and any attributes
      expect_torch(count == 3 || count == 4);
      Value parameter = with_traits(arguments[0].data(), detail::kRequiresGrad,
                                    detail::kParameter | gradient_trait(arguments[1]));
      return count == 3 ? parameter : with_attributes(parameter, arguments[3]);
    }
    case Name::rebuild_device_tensor:  // (tensor, dtype, device, requires_grad)
      expect_torch(count == 4);
      return with_traits(arguments[0].data(), detail::kRequiresGrad, gradient_trait(arguments[3]));
    default: {  // (function, class, arguments, attributes)
      expect_torch(count == 4 && knows(arguments[0].symbol) &&
                   arguments[0].symbol.name != Name::rebuild_from_type &&
                   arguments[1].symbol.name == Name::tensor_class);
      std::vector<Slot> inner = unpack(arguments[2]);
      return with_attributes(call(arguments[0].symbol, inner), arguments[3]);
    }
  }
}

std::vector<SharedRecord> Rebuilder::shared_records() const {
  std::vector<SharedRecord> records;
  for (const auto& [address, viewed] : viewed_) {
    if (viewed.views > 1) records.push_back({viewed.record, viewed.record});
  }
  for (const auto& [original, copy] : negated_) {
    const auto viewed = viewed_.find(original.first);
    if (viewed != viewed_.end() && viewed->second.views > 1) records.push_back({viewed->second.record, copy});
  }
  return records;
}

Slot Rebuilder::hold(std::span<Slot> items) {
  held_.emplace_back(items.begin(), items.end());
  return Slot({Name::arguments}, held_.size() - 1);
}

std::vector<Slot> Rebuilder::unpack(Slot& tuple) const {
  if (tuple.symbol.name == Name::arguments) {
    const std::vector<Slot>& items = held_[Access::integer(tuple.value)];
    expect_torch(items.size() <= kMostArguments);
    return items;
  }
  expect_torch(tuple.data().items().size() <= kMostArguments);
  std::vector<Slot> items;
  for (const Value& item : tuple.value.items()) items.emplace_back(Value(item));
  return items;
}

Value Rebuilder::dense(Name function, std::span<Slot> arguments) {
  DenseArguments view = read_dense_arguments(function, arguments);
  Buffer& storage = view.storage;
  if (storage.size() != 0) ++viewed_.try_emplace(storage.data(), Viewed{storage}).first->second.views;
  if (view.is_negated) storage = negated(storage, view.dtype);
  return rebuild_dense(std::move(view), detail::kTorch);
}

// (storage, offset, shape, strides, (scheme, scale, zero point, and per channel the axis), requires_grad,
// hooks)
Value Rebuilder::quantized(std::span<Slot> arguments) {
  expect_torch(arguments.size() == 7 && is_quantized(arguments[0].symbol.dtype));
  std::vector<Slot> scheme = unpack(arguments[4]);
  expect_torch((scheme.size() == 3 || scheme.size() == 4) && scheme[0].symbol.name == Name::qscheme);
  Value integers = dense(Name::rebuild_qtensor, arguments);
  if (scheme.size() == 3) {
    return Access::tagged(Tag::quantized,
                          {integers, scheme[1].data().as<double>(), scheme[2].data().as<std::int64_t>()});
  }
  return Access::tagged(Tag::quantized, {integers, tensor_in(scheme[1]), tensor_in(scheme[2]),
                                         scheme[3].data().as<std::int64_t>()});
}

// (layout, (indices, values, size, is_coalesced)), where older files lack the last, or
// (layout, (compressed indices, plain indices, values, size))
Value Rebuilder::sparse(std::span<Slot> arguments) {
  expect_torch(arguments.size() == 2 && arguments[0].symbol.name == Name::layout);
  const Value& layout = arguments[0].value;
  std::vector<Slot> parts = unpack(arguments[1]);
  const auto size = [&](std::size_t at) {
    const Shape shape = dims_of(parts[at].data());
    return Value::tuple({shape.begin(), shape.end()});
  };
  if (layout.text() == "sparse_coo") {
    expect_torch(parts.size() == 3 || parts.size() == 4);
    const bool coalesced = parts.size() == 4 && !parts[3].data().is_none() && parts[3].value.as<bool>();
    return Access::tagged(Tag::sparse,
                          {layout, size(2), tensor_in(parts[1]), tensor_in(parts[0]), coalesced});
  }
  expect_torch(parts.size() == 4);
  return Access::tagged(Tag::sparse,
                        {layout, size(3), tensor_in(parts[2]), tensor_in(parts[0]), tensor_in(parts[1])});
}

// A Value has no lazy negation. Views that have it share one negated copy of their storage.
Buffer Rebuilder::negated(const Buffer& storage, DType dtype) {
  const auto [copy, is_new] = negated_.try_emplace({storage.data(), dtype});
  if (is_new) {
    copy->second = Buffer::copy_of(storage.bytes());
    negate(copy->second.bytes(), dtype);
  }
  return copy->second;
}

}  // namespace tensorcall::serde::file
