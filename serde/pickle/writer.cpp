#include "serde/pickle/writer.h"

#include <bit>
#include <utility>

#include <tensorcall/detail/value_access.h>

#include "core/values/tags.h"
#include "serde/bytes/utf8.h"
#include "serde/pickle/prefetch.h"

namespace tensorcall::serde {
namespace {

using Access = detail::ValueAccess;

// Writes a string with the opcode that has the shortest length field.
void put_counted(ByteVector& out, ByteSpan bytes, Op one_byte, Op four_bytes, Op eight_bytes) {
  if (std::in_range<std::uint8_t>(bytes.size())) {
    put(out, one_byte, static_cast<std::uint8_t>(bytes.size()));
  } else if (std::in_range<std::uint32_t>(bytes.size())) {
    put(out, four_bytes, static_cast<std::uint32_t>(bytes.size()));
  } else {
    put(out, eight_bytes, std::uint64_t{bytes.size()});
  }
  put_bytes(out, bytes);
}

const detail::TensorBody& checked(const detail::TensorBody& tensor) {
  if (tensor.shape.size() > kMaxRank) {
    refuse("a tensor of {} dimensions cannot be sent: the most is {}", tensor.shape.size(), kMaxRank);
  }
  return tensor;
}

const Value& value_of(const Value& item) noexcept { return item; }
const Value& value_of(const Value::Entry& entry) noexcept { return entry.second; }

// Null unless there is such an item, and it is a tensor.
template <class Item>
const detail::TensorBody* tensor_at(std::span<const Item> items, std::size_t index) noexcept {
  if (index >= items.size() || value_of(items[index]).kind() != Value::Kind::tensor) return nullptr;
  return &Access::tensor(value_of(items[index]));
}

}  // namespace

// As Python does, so that the reader's stack stays in the cache however large a container is.
template <class Item, class Write>
void PickleWriter::in_batches(std::span<const Item> items, Op add_them, Write write_item) {
  do {
    const std::size_t count = std::min(items.size(), kPickleBatch);
    put(out_, Op::mark);
    for (std::size_t i = 0; i != count; ++i) {
      if (const auto* far = tensor_at(items, i + 2 * kPrefetchDistance)) prefetch_description(*far);
      if (const auto* near = tensor_at(items, i + kPrefetchDistance)) prefetch(*near);
      write_item(items[i]);
    }
    put(out_, add_them);
    items = items.subspan(count);
  } while (!items.empty());
}

void PickleWriter::dump(const Value& root) {
  write(root, 0);
  put(out_, Op::stop);
}

void PickleWriter::dump_tuple(std::span<const Value> items) {
  begin_tuple(items.size());
  for (const Value& item : items) write(item, 0);
  end_tuple(items.size());
  put(out_, Op::stop);
}

void PickleWriter::ask_for(std::uint64_t size) {
  constexpr std::uint64_t kStep = std::uint64_t{1} << 20;
  if (size_limits_ != nullptr) size_limits_->require(size, 0, size);
  allowed_size_ = size + kStep;
}

template <class Write>
void PickleWriter::write_once(const void* identity, Write write_in_full) {
  if (const auto known = memo_.find(identity); known != memo_.end())
    return put(out_, Op::long_binget, known->second);
  write_in_full();
  put(out_, Op::memoize);
  memo_.emplace(identity, static_cast<std::uint32_t>(memo_.size()));
}

void PickleWriter::write_text_or_digits(const Value& value) {
  const ByteSpan bytes = Access::bytes(value);
  const auto write_in_full = [&] {
    make_room(bytes.size());
    value.kind() == Value::Kind::text ? write_text(chars_of(bytes)) : write_digits(bytes);
  };
  // A long one has an allocation to itself, which only its copies share.
  if (bytes.size() < kLongText || protocol_ < 4 || Access::unique(value)) return write_in_full();
  write_once(bytes.data(), write_in_full);
}

void PickleWriter::write(const Value& value, std::uint32_t depth) {
  using enum Value::Kind;
  switch (value.kind()) {
    case none:
      return put(out_, Op::none);
    case boolean:
      return put(out_, Access::integer(value) != 0 ? Op::newtrue : Op::newfalse);
    case integer:
      return write_integer(Access::integer(value));
    case real:
      return write_real(Access::number(value).real());
    case complex:
      write_global("builtins", "complex");
      write_real(Access::number(value).real());
      write_real(Access::number(value).imag());
      return put(out_, Op::tuple2, Op::reduce);
    case big_integer:
    case text:
      return write_text_or_digits(value);
    case bytes:
      if (write_out_of_band(value)) return;
      make_room(Access::bytes(value).size());
      return write_bytes(Access::bytes(value));
    case bytearray:
      if (write_out_of_band(value)) return;
      make_room(Access::bytes(value).size());
      put(out_, Op::bytearray8, std::uint64_t{Access::bytes(value).size()});
      return put_bytes(out_, Access::bytes(value));
    case tensor:
      return write_tensor(checked(Access::tensor(value)));
    case reference:
      return write_reference(value);
    case object:
      refuse("a tc::Object stays where it is: make it with remote or keep, and send the reference");
    default:
      if (protocol_ < 4 || !Access::container(value).aliased) return write_container(value, depth + 1);
      return write_once(&Access::container(value), [&] { write_container(value, depth + 1); });
  }
}

void PickleWriter::write_reference(const Value& /*reference*/) {
  refuse("a reference means nothing outside its group, and cannot be stored: fetch its value");
}

void PickleWriter::write_container(const Value& value, std::uint32_t depth) {
  using enum Value::Kind;
  if (depth > kMaxDepth) refuse("a value that nests more than {} containers cannot be sent", kMaxDepth);
  make_room(0);
  switch (value.kind()) {
    case tuple: {
      const detail::Tag tag = Access::tag(value);
      if (tag != detail::Tag::none) write_global("tensorcall", core::name_of(tag));
      begin_tuple(value.items().size());
      write_items(value.items(), depth);
      end_tuple(value.items().size());
      if (tag != detail::Tag::none) put(out_, Op::reduce);
      return;
    }
    case list:
      put(out_, Op::empty_list);
      return in_batches(value.items(), Op::appends, [&](const Value& item) { write(item, depth); });
    case set:
      put(out_, Op::empty_set, Op::mark);
      write_items(value.items(), depth);
      return put(out_, Op::additems);
    case frozenset:
      put(out_, Op::mark);
      write_items(value.items(), depth);
      return put(out_, Op::frozenset);
    case dict:
      put(out_, Op::empty_dict);
      return write_entries(value.entries(), depth);
    default:
      write_global("collections", "OrderedDict");
      put(out_, Op::empty_tuple, Op::reduce);
      write_entries(value.entries(), depth);
      if (value.attributes().empty()) return;
      put(out_, Op::empty_dict);
      write_entries(value.attributes(), depth);
      return put(out_, Op::build);
  }
}

void PickleWriter::write_items(std::span<const Value> items, std::uint32_t depth) {
  for (const Value& item : items) write(item, depth);
}

void PickleWriter::write_entries(std::span<const Value::Entry> entries, std::uint32_t depth) {
  if (entries.empty()) return;
  in_batches(entries, Op::setitems, [&](const Value::Entry& entry) {
    write(entry.first, depth);
    write(entry.second, depth);
  });
}

void PickleWriter::write_integer(std::int64_t number) {
  if (std::in_range<std::uint8_t>(number)) return put(out_, Op::binint1, static_cast<std::uint8_t>(number));
  if (std::in_range<std::uint16_t>(number)) return put(out_, Op::binint2, static_cast<std::uint16_t>(number));
  if (std::in_range<std::int32_t>(number)) return put(out_, Op::binint, static_cast<std::int32_t>(number));
  put(out_, Op::long1, std::uint8_t{sizeof number}, number);
}

void PickleWriter::write_digits(ByteSpan digits) {
  if (std::in_range<std::uint8_t>(digits.size())) {
    put(out_, Op::long1, static_cast<std::uint8_t>(digits.size()));
  } else if (std::in_range<std::int32_t>(digits.size())) {
    put(out_, Op::long4, static_cast<std::int32_t>(digits.size()));
  } else {
    refuse("an integer of {} bytes is too long for pickle", digits.size());
  }
  put_bytes(out_, digits);
}

void PickleWriter::write_real(double number) {
  put(out_, Op::binfloat, __builtin_bswap64(std::bit_cast<std::uint64_t>(number)));
}

void PickleWriter::write_text(std::string_view text) {
  const ByteSpan bytes = bytes_of(text);
  if (!is_utf8(bytes))
    refuse("a string that is not valid UTF-8 cannot be sent as text: send it as tc::Bytes");
  if (protocol_ >= 4) return put_counted(out_, bytes, Op::short_binunicode, Op::binunicode, Op::binunicode8);
  if (!std::in_range<std::uint32_t>(bytes.size())) refuse("a tensor zip cannot hold text of 4 GiB or more");
  put(out_, Op::binunicode, static_cast<std::uint32_t>(bytes.size()));
  put_bytes(out_, bytes);
}

void PickleWriter::write_bytes(ByteSpan bytes) {
  put_counted(out_, bytes, Op::short_binbytes, Op::binbytes, Op::binbytes8);
}

void PickleWriter::write_global(std::string_view module, std::string_view name) {
  put(out_, Op::global);
  put_bytes(out_, bytes_of(module));
  put(out_, '\n');
  put_bytes(out_, bytes_of(name));
  put(out_, '\n');
}

}  // namespace tensorcall::serde
