// Any value that a message can hold: Python's plain data, and tensors. Values never change and copies share
// their contents, so they are cheap to copy and different copies may be used from different threads.
#pragma once

#include <complex>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <tensorcall/buffer.h>
#include <tensorcall/detail/export.h>
#include <tensorcall/detail/ref.h>
#include <tensorcall/detail/small_vector.h>
#include <tensorcall/tensor.h>

namespace tensorcall {

// Converts a T to a Value and back. Include <tensorcall/convert.h> to use `Value::from` and `Value::as`.
template <class T>
struct Converter;

namespace detail {
struct ValueAccess;
}  // namespace detail

// A byte string, as opposed to text. Copies share the bytes.
class TENSORCALL_API Bytes {
 public:
  Bytes() = default;
  // Shares the buffer. Throws UsageError unless it is in host memory.
  explicit Bytes(Buffer buffer) : buffer_(std::move(buffer)) {
    if (!buffer_.device().is_cpu()) throw_not_on_host();
  }
  // These copy.
  explicit Bytes(std::span<const std::byte> bytes) : buffer_(Buffer::copy_of(bytes)) {}
  explicit Bytes(std::string_view chars) : Bytes(std::as_bytes(std::span(chars))) {}

  // These borrow memory that the caller keeps alive.
  static Bytes view(const void* data, std::size_t size) { return Bytes(Buffer::view(data, size)); }
  static Bytes view(std::span<const std::byte> bytes) { return view(bytes.data(), bytes.size()); }
  static Bytes view(std::string_view chars) { return view(chars.data(), chars.size()); }

  const std::byte* data() const noexcept { return buffer_.data(); }
  std::size_t size() const noexcept { return buffer_.size(); }
  bool empty() const noexcept { return size() == 0; }
  std::string_view chars() const noexcept { return {reinterpret_cast<const char*>(data()), size()}; }
  const Buffer& buffer() const noexcept { return buffer_; }

  friend bool operator==(const Bytes& a, const Bytes& b) noexcept { return a.chars() == b.chars(); }

 private:
  friend class Value;

  [[noreturn]] static void throw_not_on_host();

  Buffer buffer_;
};

class TENSORCALL_API Value {
 public:
  enum class Kind : std::uint8_t {
    none,
    boolean,
    integer,      // fits in std::int64_t
    big_integer,  // does not
    real,
    complex,
    text,
    bytes,
    bytearray,
    tensor,
    reference,  // this and `object` are in <tensorcall/reference.h>
    object,
    list,
    tuple,
    set,
    frozenset,
    dict,
    ordered_dict,
  };

  using Entry = std::pair<Value, Value>;

  // Makes None, which is also what a move leaves behind.
  Value() = default;
  template <std::integral T>
  Value(T number) : kind_(std::same_as<T, bool> ? Kind::boolean : Kind::integer) {
    static_assert(sizeof(T) <= 8, "use Value::big_integer");
    payload_.integer = static_cast<std::int64_t>(number);  // NOLINT(bugprone-signed-char-misuse)
    if constexpr (std::is_unsigned_v<T> && sizeof(T) == 8) {
      if (payload_.integer < 0) widen();
    }
  }
  template <std::floating_point T>
  Value(T number) noexcept : kind_(Kind::real), payload_{.number = {static_cast<double>(number), 0}} {}
  template <std::floating_point T>
  Value(std::complex<T> number) noexcept
      : kind_(Kind::complex),
        payload_{.number = {static_cast<double>(number.real()), static_cast<double>(number.imag())}} {}
  // Text is copied. It must be UTF-8 by the time it is sent.
  Value(std::string_view text) : Value(Kind::text, std::as_bytes(std::span(text))) {}
  Value(const std::string& text) : Value(std::string_view(text)) {}
  Value(const char* text) : Value(std::string_view(text)) {}
  Value(std::nullptr_t) = delete;
  Value(Bytes bytes) noexcept : kind_(Kind::bytes), payload_{.range = {bytes.data(), bytes.size()}} {
    owner_ = std::move(bytes.buffer_).take_storage();
  }
  Value(Tensor tensor) noexcept : kind_(Kind::tensor), owner_(std::move(tensor.body_)) {}

  Value(const Value&) = default;
  Value(Value&& other) noexcept
      : kind_(std::exchange(other.kind_, Kind::none)),
        short_size_(other.short_size_),
        payload_(other.payload_),
        owner_(std::move(other.owner_)) {}
  Value& operator=(Value other) noexcept {
    kind_ = other.kind_;
    short_size_ = other.short_size_;
    payload_ = other.payload_;
    owner_ = std::move(other.owner_);
    return *this;
  }
  ~Value() = default;

  // Makes an integer from two's complement, least significant byte first. One that fits in 64 bits has the
  // kind `integer`.
  static Value big_integer(std::span<const std::byte> digits);
  static Value bytearray(Bytes bytes) noexcept;
  // These make containers, which keep their order and are not searched for duplicates.
  static Value list(std::vector<Value> items);
  static Value tuple(std::vector<Value> items);
  static Value set(std::vector<Value> items);
  static Value frozenset(std::vector<Value> items);
  static Value dict(std::vector<Entry> entries);
  // `attributes` are those of the Python object, such as a state dict's "_metadata".
  static Value ordered_dict(std::vector<Entry> entries, std::vector<Entry> attributes = {});

  // Converts from any type that has a Converter.
  template <class T>
  static Value from(T&& value) {
    return Converter<std::decay_t<T>>::to_value(std::forward<T>(value));
  }

  // Converts to any type that has a Converter. Throws a TypeError that says what was found, and where.
  template <class T>
  T as() const& {
    return Converter<T>::from_value(Value(*this));
  }
  // The same, but it moves out whatever no other Value shares.
  template <class T>
  T as() && {
    return Converter<T>::from_value(std::move(*this));
  }

  Kind kind() const noexcept { return kind_; }
  bool is_none() const noexcept { return kind_ == Kind::none; }

  // These look inside without copying, and throw TypeError for another kind. The result is valid until this
  // Value is moved, assigned or destroyed.
  std::string_view text() const;
  std::span<const std::byte> bytes() const;   // bytes, bytearray, or a big integer's digits
  std::span<const Value> items() const;       // list, tuple, set or frozenset
  std::span<const Entry> entries() const;     // dict or ordered dict
  std::span<const Entry> attributes() const;  // dict or ordered dict
  // A dict's value for `key`, or null. Takes linear time.
  const Value* find(const Value& key) const;

  // Values are equal if they have the same kind and contents. Order does not matter in a set or a plain dict.
  // NaN equals NaN, and CPU tensors are equal if their dtype, shape and elements' bits are. An object equals
  // only itself.
  friend TENSORCALL_API bool operator==(const Value& a, const Value& b);

 private:
  friend struct detail::ValueAccess;

  static constexpr std::uint8_t kNotShort = 0xff;

  // Scalars, short text and byte strings need no allocation of their own.
  union Payload {
    std::int64_t integer;
    struct {
      double real, imag;
    } number;
    struct {
      const std::byte* data;
      std::size_t size;
    } range;
    std::byte short_bytes[16];
  };

  Value(Kind kind, std::span<const std::byte> bytes_to_copy);
  Value(Kind kind, detail::Ref<const detail::Counted> owner) noexcept
      : kind_(kind), owner_(std::move(owner)) {}

  // Makes a big integer of an unsigned one whose top bit is set.
  void widen() noexcept {
    kind_ = Kind::big_integer;
    short_size_ = 9;
    const std::int64_t bits = payload_.integer;
    payload_ = {.short_bytes = {}};
    std::memcpy(payload_.short_bytes, &bits, sizeof bits);
  }

  template <class T>
  detail::Ref<T> take_owner() noexcept {
    kind_ = Kind::none;
    return detail::Ref<T>::adopt(static_cast<T*>(const_cast<detail::Counted*>(owner_.leak())));
  }
  Buffer take_buffer() noexcept {
    return {payload_.range.data, payload_.range.size, take_owner<detail::Storage>()};
  }
  Tensor take_tensor() noexcept {
    Tensor tensor;
    tensor.body_ = take_owner<const detail::TensorBody>();
    return tensor;
  }

  Kind kind_ = Kind::none;
  std::uint8_t short_size_ = kNotShort;
  Payload payload_{.range = {}};
  detail::Ref<const detail::Counted> owner_;
};

// The name that Python gives the type, such as "int" or "OrderedDict".
TENSORCALL_API std::string_view to_string(Value::Kind kind) noexcept;

namespace detail {

// The values of one message.
using Values = SmallVector<Value, 4>;

}  // namespace detail
}  // namespace tensorcall
