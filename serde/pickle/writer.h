// Writes Values as a pickle stream. How a tensor is written is up to the subclass.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string_view>

#include <tensorcall/detail/value_access.h>
#include <tensorcall/tensor.h>
#include <tensorcall/value.h>

#include "serde/bytes/byte_io.h"
#include "serde/pickle/opcodes.h"
#include "serde/size_limits.h"

namespace tensorcall::serde {

class PickleWriter {
 public:
  // These write the rest of the stream, and throw SerializationError.
  void dump(const Value& root);
  void dump_tuple(std::span<const Value> items);

 protected:
  // Protocol 2 has no opcodes for bytes, bytearrays and sets, so those must not reach this class. The
  // size limits may be null.
  PickleWriter(ByteVector& out, std::uint8_t protocol, const SizeLimits* size_limits)
      : out_(out), protocol_(protocol), size_limits_(size_limits) {
    put(out_, Op::proto, protocol);
  }
  ~PickleWriter() = default;

  // The tensor is on the CPU, and has at most kMaxRank dimensions.
  virtual void write_tensor(const detail::TensorBody& tensor) = 0;
  // The tensor will be written soon, and its description is in the cache.
  virtual void prefetch(const detail::TensorBody& tensor) const noexcept = 0;
  // May write bytes or a bytearray in its own way, and returns whether it did.
  virtual bool write_out_of_band(const Value& /*bytes*/) { return false; }
  virtual void write_reference(const Value& reference);

  // `depth` counts the containers around the value. A subclass that overrides this sees every value.
  virtual void write(const Value& value, std::uint32_t depth);
  void write_items(std::span<const Value> items, std::uint32_t depth);

  ByteVector& out() noexcept { return out_; }
  void write_integer(std::int64_t number);
  void write_text(std::string_view text);
  void write_bytes(ByteSpan bytes);
  void write_global(std::string_view module, std::string_view name);

  void begin_tuple(std::size_t size) {
    if (size > 3) put(out_, Op::mark);
  }
  void end_tuple(std::size_t size) {
    static constexpr Op kBySize[] = {Op::empty_tuple, Op::tuple1, Op::tuple2, Op::tuple3};
    put(out_, size > 3 ? Op::tuple : kBySize[size]);
  }

 private:
  // Before the stream grows by that much.
  void make_room(std::size_t bytes) {
    if (out_.size() + bytes > allowed_size_) [[unlikely]]
      ask_for(out_.size() + bytes);
  }
  void ask_for(std::uint64_t size);
  template <class Write>
  void write_once(const void* identity, Write write_in_full);
  template <class Item, class Write>
  void in_batches(std::span<const Item> items, Op add_them, Write write_item);
  void write_text_or_digits(const Value& value);
  void write_container(const Value& value, std::uint32_t depth);
  void write_entries(std::span<const Value::Entry> entries, std::uint32_t depth);
  void write_real(double number);
  void write_digits(ByteSpan digits);

  ByteVector& out_;
  const std::uint8_t protocol_;
  const SizeLimits* const size_limits_;
  std::uint64_t allowed_size_ = kUncheckedBytes;
  std::map<const void*, std::uint32_t> memo_;
};

}  // namespace tensorcall::serde
