#include "serde/torch/dense_tensor.h"

#include <algorithm>

#include <tensorcall/convert.h>

#include "serde/torch/names.h"
#include "serde/torch/symbols.h"

namespace tensorcall::serde {
namespace {

// A file's reader has made it a value, since a file may also hold a dtype as data.
DType dtype_in(Slot& slot) {
  if (slot.symbol.name == Symbol::Name::dtype) return slot.symbol.dtype;
  expect_torch(detail::ValueAccess::tag(slot.data()) == detail::Tag::torch_dtype &&
               slot.value.items().size() == 1);
  const std::optional<DType> dtype = find_dtype(slot.value.items()[0].text());
  if (!dtype) refuse("the archive has a tensor of an unknown dtype");
  return *dtype;
}

}  // namespace

void expect_torch(bool as_pytorch_writes_it) {
  if (!as_pytorch_writes_it) refuse("the archive rebuilds a tensor from unknown arguments");
}

// All start with (storage, offset, shape, strides). Version 2 adds (requires_grad, hooks), and version 3 the
// dtype too. Either may end with a dict of the lazy bits.
DenseArguments read_dense_arguments(Symbol::Name function, std::span<Slot> arguments) {
  using Name = Symbol::Name;
  constexpr std::size_t kMostBits = 8;
  const bool has_flags = function == Name::rebuild_tensor_v2 || function == Name::rebuild_tensor_v3;
  const std::size_t required = function == Name::rebuild_tensor      ? 4
                               : function == Name::rebuild_tensor_v2 ? 6
                                                                     : 7;
  const bool has_bits = has_flags && arguments.size() == required + 1;
  expect_torch((has_bits || arguments.size() == required) && arguments[0].symbol.name == Name::storage);

  DenseArguments dense{
      .storage = detail::ValueAccess::buffer(std::move(arguments[0].value)),
      .dtype = function == Name::rebuild_tensor_v3 ? dtype_in(arguments[6]) : arguments[0].symbol.dtype,
      .offset = arguments[1].data().as<std::int64_t>(),
      .shape = dims_of(arguments[2].data()),
      .strides = dims_of(arguments[3].data())};
  if (has_flags && arguments[4].data().as<bool>()) dense.traits |= detail::kRequiresGrad;
  if (has_bits && !arguments.back().data().is_none()) {
    const Value& bits = arguments.back().value;
    expect_torch(bits.entries().size() <= kMostBits);
    // As in PyTorch, a bit is set if its name is there at all.
    if (bits.find("conj") != nullptr && is_complex(dense.dtype)) dense.traits |= detail::kConjugate;
    dense.is_negated = bits.find("neg") != nullptr;
  }
  return dense;
}

Value rebuild_dense(DenseArguments&& arguments, std::uint8_t more_traits) {
  auto& [storage, dtype, offset, shape, strides, traits, is_negated] = arguments;
  expect_torch(strides.size() == shape.size() &&
               std::ranges::all_of(strides, [](auto each) { return each >= 0; }));
  // A view without elements may start anywhere.
  if (offset != 0 && detail::byte_size(shape, dtype) != 0) {
    const std::size_t start = detail::byte_size({&offset, 1}, dtype);
    if (start > storage.size()) refuse("the archive has a tensor that starts past the end of its storage");
    storage = storage.slice(start, storage.size() - start);
  }
  return make_tensor(std::move(storage), dtype, shape, strides, traits | more_traits);
}

}  // namespace tensorcall::serde
