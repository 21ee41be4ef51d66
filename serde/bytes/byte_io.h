// Reading and writing little-endian bytes. Every read is checked against the end of the input.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>

#include <fmt/core.h>

#include <tensorcall/error.h>
#include <tensorcall/frame.h>

namespace tensorcall::serde {

using ByteSpan = std::span<const std::byte>;
using ByteVector = decltype(Frame::head);

inline ByteSpan bytes_of(std::string_view chars) noexcept { return std::as_bytes(std::span(chars)); }
inline std::string_view chars_of(ByteSpan bytes) noexcept {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// Out of line and cold, so that a check costs its caller one comparison.
template <class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const char* format, Args... args) {
  throw SerializationError(fmt::vformat(format, fmt::make_format_args(args...)));
}

// Makes a name from the input fit for an error message.
inline std::string printable(std::string_view name) {
  std::string shown(name.substr(0, 100));
  for (char& c : shown) {
    if (c < ' ' || c > '~') c = '?';
  }
  return shown;
}

// `name` is the member of Limits that `limit` comes from.
inline void check_limit(std::uint64_t amount, std::uint64_t limit, const char* name) {
  if (amount > limit) refuse("the message exceeds Limits::{}: {} is more than {}", name, amount, limit);
}

constexpr std::uint64_t saturating_add(std::uint64_t a, std::uint64_t b) noexcept {
  return a + (b < ~a ? b : ~a);
}

// Lengthens `out` and returns the new bytes, which are not initialised.
inline std::byte* extend(ByteVector& out, std::size_t count) {
  const std::size_t size = out.size();
  out.resize(size + count);
  return out.data() + size;
}

// Appends the fields as they lie in memory, without padding.
template <class... Fields>
[[gnu::always_inline]] inline void put(ByteVector& out, Fields... fields) {
  std::byte* next = extend(out, (sizeof fields + ...));
  ((std::memcpy(next, &fields, sizeof fields), next += sizeof fields), ...);
}

inline void put_bytes(ByteVector& out, ByteSpan bytes) {
  if (!bytes.empty()) std::memcpy(extend(out, bytes.size()), bytes.data(), bytes.size());
}

inline constexpr std::size_t kMaxVarintBytes = 10;

// LEB128. Returns the end of what it wrote.
inline std::byte* write_varint(std::byte* out, std::uint64_t number) noexcept {
  for (; number >= 0x80; number >>= 7) *out++ = static_cast<std::byte>(number | 0x80);
  *out++ = static_cast<std::byte>(number);
  return out;
}

class Cursor {
 public:
  explicit Cursor(ByteSpan input) noexcept : next_(input.data()), end_(input.data() + input.size()) {}

  std::size_t remaining() const noexcept { return static_cast<std::size_t>(end_ - next_); }
  bool at_end() const noexcept { return next_ == end_; }
  ByteSpan rest() const noexcept { return {next_, remaining()}; }

  void need(std::uint64_t count) const {
    if (count > remaining())
      refuse("the message is truncated: {} bytes are needed, {} are left", count, remaining());
  }

  ByteSpan take(std::uint64_t count) {
    need(count);
    next_ += count;
    return {next_ - count, count};
  }

  // Copies, so the result cannot change even if the input is in shared memory.
  template <class T>
  T read() {
    T field;
    std::memcpy(&field, take(sizeof field).data(), sizeof field);
    return field;
  }

  // Consumes the next byte if it is `expected`.
  template <class Byte>
  bool skip(Byte expected) noexcept {
    if (at_end() || *next_ != static_cast<std::byte>(expected)) return false;
    ++next_;
    return true;
  }

  // LEB128, up to 2^63 - 1.
  std::uint64_t varint() {
    std::uint64_t number = 0;
    for (int shift = 0; shift != 63; shift += 7) {
      const auto digit = read<std::uint8_t>();
      number |= std::uint64_t{digit & 0x7fU} << shift;
      if (digit < 0x80) return number;
    }
    refuse("the message holds a number of more than 63 bits where a length belongs");
  }

 private:
  const std::byte* next_;
  const std::byte* end_;
};

}  // namespace tensorcall::serde
