#include "serde/pickle/tensor_descriptor.h"

#include <array>
#include <utility>

#include <tensorcall/detail/value_access.h>

namespace tensorcall::serde::descriptor {
namespace {

constexpr std::uint64_t kTensorFlags = detail::kAllTraits << kTraitsShift | kStrides | kTied;

void check_size(std::uint64_t described, std::uint64_t found) {
  if (described != found) refuse("the pickle describes {} bytes, but their buffer has {}", described, found);
}

// Both are inlined so that the cursor and the buffer stay in registers. This one calls `take_buffer` once it
// has read the descriptor.
template <class TakeBuffer>
[[gnu::always_inline]] inline Value read_tensor(Cursor& input, std::uint64_t flags, TakeBuffer take_buffer) {
  const auto dtype = input.read<DType>();
  const std::size_t rank = input.read<std::uint8_t>();
  if (rank > kMaxRank)
    refuse("the pickle describes a tensor of {} dimensions; the most is {}", rank, kMaxRank);
  std::array<std::int64_t, std::size_t{2} * kMaxRank> numbers;
  const std::size_t count = (flags & kStrides) != 0 ? 2 * rank : rank;
  for (std::size_t i = 0; i != count; ++i) numbers[i] = static_cast<std::int64_t>(input.varint());

  Buffer buffer = take_buffer();
  const std::size_t size = buffer.size();
  const std::span<const std::int64_t> dims(numbers.data(), count);
  auto tensor = detail::make_ref<const detail::TensorBody>(std::move(buffer), dtype, dims.first(rank),
                                                           dims.subspan(rank), flags >> kTraitsShift);
  // With a stride of zero, a few bytes could pose as a tensor of any size.
  if (tensor->layout == detail::Layout::scattered) refuse("the pickle describes a tensor that is not dense");
  check_size(tensor->nbytes, size);
  return detail::ValueAccess::make(Value::Kind::tensor, std::move(tensor));
}

[[gnu::always_inline]] inline Value read_bytes(Cursor& input, std::uint64_t flags, Buffer&& buffer) {
  if (flags != kBytes && flags != kBytearray)
    refuse("the pickle has a descriptor with unknown flags: {:#x}", flags);
  check_size(input.varint(), buffer.size());
  Bytes bytes(std::move(buffer));
  return flags == kBytes ? Value(std::move(bytes)) : Value::bytearray(std::move(bytes));
}

}  // namespace

Value read_with_elements(ByteSpan descriptor) {
  Cursor input(descriptor);
  const std::uint64_t flags = input.varint();
  if ((flags & ~kTensorFlags) != 0) refuse("the pickle has a descriptor with unknown flags: {:#x}", flags);
  if (!input.skip(0)) refuse("the pickle refers to buffer {} of 0", input.varint());
  return read_tensor(input, flags, [&] { return Buffer::copy_of(input.rest()); });
}

[[gnu::noinline]] Value read(ByteSpan descriptor, Frame& frame, std::span<const Value> references) {
  Cursor input(descriptor);
  const std::uint64_t flags = input.varint();
  const std::uint64_t index = input.varint();
  if (flags == kReference) [[unlikely]] {
    if (index >= references.size() || !input.at_end())
      refuse("the pickle has a reference that is not listed");
    return references[index];
  }
  if (index >= frame.parts.size()) refuse("the pickle refers to buffer {} of {}", index, frame.parts.size());
  // Taking the buffer leaves the tensor as its only owner, so that it can be given away again.
  Buffer& part = frame.parts[index].buffer;
  Buffer buffer = (flags & kTied) != 0 ? part : std::exchange(part, {});
  Value value = (flags & ~kTensorFlags) == 0 ? read_tensor(input, flags, [&] { return std::move(buffer); })
                                             : read_bytes(input, flags, std::move(buffer));
  if (!input.at_end()) refuse("the pickle has a descriptor that is too long");
  return value;
}

}  // namespace tensorcall::serde::descriptor
