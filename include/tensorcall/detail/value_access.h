// The inside of a Value, for converters and codecs. Nothing here checks the kind: the caller has.
#pragma once

#include <complex>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include <tensorcall/detail/export.h>
#include <tensorcall/detail/ref.h>
#include <tensorcall/tensor.h>
#include <tensorcall/value.h>

namespace tensorcall::detail {

// Marks a tuple as the parts of something that only Python has a type for. C++ sees the tuple, and passes the
// tag on with it. docs/serialization.md lists each one's items.
enum class Tag : std::uint8_t {
  none,
  keywords,
  pickled_arguments,
  pickled,
  counter,
  numpy_array,
  torch_size,
  torch_dtype,
  torch_device,
  sparse,
  quantized,
  standard,
  actor,
  stack,
};

struct TENSORCALL_API ContainerBody : Counted {
  // One Python object, which its message refers to more than once.
  bool aliased = false;
  Tag tag = Tag::none;
};

struct TENSORCALL_API SequenceBody final : ContainerBody {
  explicit SequenceBody(std::vector<Value> contents) noexcept : items(std::move(contents)) {}

  std::vector<Value> items;
};

struct TENSORCALL_API DictBody final : ContainerBody {
  std::vector<Value::Entry> entries;
  std::vector<Value::Entry> attributes;
};

struct ValueAccess {
  static std::int64_t integer(const Value& value) noexcept { return value.payload_.integer; }
  static std::complex<double> number(const Value& value) noexcept {
    return {value.payload_.number.real, value.payload_.number.imag};
  }
  // Of text, bytes, a bytearray or a big integer.
  static std::span<const std::byte> bytes(const Value& value) noexcept {
    if (value.short_size_ != Value::kNotShort) return {value.payload_.short_bytes, value.short_size_};
    return {value.payload_.range.data, value.payload_.range.size};
  }
  static const TensorBody& tensor(const Value& value) noexcept {
    return value.owner_ ? static_cast<const TensorBody&>(*value.owner_) : TensorBody::none();
  }

  // A container may be changed only while it is being built, or if it is `unique`.
  static SequenceBody& sequence(const Value& value) noexcept { return body<SequenceBody>(value); }
  static DictBody& dict(const Value& value) noexcept { return body<DictBody>(value); }
  static ContainerBody& container(const Value& value) noexcept { return body<ContainerBody>(value); }
  static bool unique(const Value& container) noexcept { return container.owner_->unique(); }

  static Value make(Value::Kind kind, Ref<const Counted> body) noexcept { return {kind, std::move(body)}; }
  static Value tagged(Tag tag, std::vector<Value> items) {
    Value tuple = Value::tuple(std::move(items));
    container(tuple).tag = tag;
    return tuple;
  }
  // Of any value.
  static Tag tag(const Value& value) noexcept {
    return value.kind() == Value::Kind::tuple ? container(value).tag : Tag::none;
  }
  // Of bytes or a bytearray.
  static Buffer buffer(Value value) noexcept { return value.take_buffer(); }
  static Tensor take_tensor(Value& value) noexcept { return value.take_tensor(); }

  template <class Body>
  static Body& body(const Value& value) noexcept {
    return static_cast<Body&>(const_cast<Counted&>(*value.owner_));
  }
};

}  // namespace tensorcall::detail
