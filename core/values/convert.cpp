#include <algorithm>
#include <cstring>
#include <string>

#include <fmt/format.h>

#include <tensorcall/convert.h>

namespace tensorcall::detail {
namespace {

using Kind = Value::Kind;

// Keeps the path apart from the reason, so that each container on the way out can extend it.
class Mismatch final : public TypeError {
 public:
  Mismatch(std::string at, std::string why)
      : TypeError(at.empty() ? why : fmt::format("at {}: {}", at, why)),
        path(std::move(at)),
        reason(std::move(why)) {}

  std::string path;
  std::string reason;
};

[[noreturn]] void rethrow_within(const std::string& step) {
  try {
    throw;
  } catch (const Mismatch& inner) {
    throw Mismatch(step + inner.path, inner.reason);
  } catch (const TypeError& inner) {
    throw Mismatch(step, inner.what());
  }
}

std::string quote(std::string_view text) {
  constexpr std::size_t kLongest = 60;
  if (text.size() <= kLongest) return fmt::format("\"{}\"", text);
  std::size_t cut = kLongest;
  while (cut != 0 && (text[cut] & 0xc0) == 0x80) --cut;  // not inside a UTF-8 sequence
  return fmt::format("\"{}...\"", text.substr(0, cut));
}

std::string describe(const Value& value) {
  if (ValueAccess::tag(value) == Tag::pickled) return "a pickled Python object";
  switch (value.kind()) {
    case Kind::none:
      return "None";
    case Kind::integer:
      return fmt::format("the integer {}", ValueAccess::integer(value));
    case Kind::big_integer:
      return "an integer beyond int64";
    case Kind::real:
      return fmt::format("the float {}", ValueAccess::number(value).real());
    case Kind::text:
      return "the text " + quote(value.text());
    case Kind::bytes:
      return "bytes";
    case Kind::tensor:
      return "a tensor";
    case Kind::list:
    case Kind::tuple:
    case Kind::set:
    case Kind::frozenset:
      return fmt::format("a {} of length {}", to_string(value.kind()), value.items().size());
    case Kind::object:
      return "an object";
    case Kind::ordered_dict:
      return "an OrderedDict";
    default:
      return fmt::format("a {}", to_string(value.kind()));
  }
}

}  // namespace

void throw_mismatch(std::string_view expected, const Value& found) {
  throw Mismatch("", fmt::format("expected {}, found {}", expected, describe(found)));
}

void rethrow_at(const Value& index_or_key) {
  if (index_or_key.kind() == Kind::integer)
    rethrow_within(fmt::format("[{}]", ValueAccess::integer(index_or_key)));
  if (index_or_key.kind() == Kind::text) rethrow_within(fmt::format("[{}]", quote(index_or_key.text())));
  rethrow_within(fmt::format("[{}]", describe(index_or_key)));
}

void rethrow_in_key() { rethrow_within("<key>"); }

std::uint64_t integer_in_range(const Value& value, std::int64_t min, std::uint64_t max) {
  if (value.kind() == Kind::big_integer) {
    const auto digits = value.bytes();
    std::uint64_t number = 0;
    std::memcpy(&number, digits.data(), sizeof number);
    if (digits.size() == sizeof number + 1 && digits.back() == std::byte{0} && number <= max) return number;
  } else if (value.kind() != Kind::integer) {
    throw_mismatch("an integer", value);
  }
  throw_mismatch(fmt::format("an integer from {} to {}", min, max), value);
}

double real_from_integer(const Value& value) {
  if (value.kind() == Kind::integer) return static_cast<double>(ValueAccess::integer(value));
  if (value.kind() != Kind::big_integer) throw_mismatch("a number", value);
  const auto digits = value.bytes();
  long double number = digits.back() >= std::byte{0x80} ? -1 : 0;
  for (std::size_t i = digits.size(); i-- != 0;) {
    number = number * 256 + std::to_integer<int>(digits[i]);
    if (std::abs(number) > std::numeric_limits<double>::max())
      throw_mismatch("a number that fits a float", value);
  }
  return static_cast<double>(number);
}

// A complex element is two floats, and the last bit of the second is the sign of the imaginary part.
void resolve_conjugate(Value& tensor) {
  const std::uint8_t traits = ValueAccess::tensor(tensor).traits & ~kConjugate;
  const Tensor copy = ValueAccess::take_tensor(tensor).clone();
  const std::size_t size = element_size(copy.dtype());
  for (std::size_t end = size; end <= copy.nbytes(); end += size)
    copy.buffer().data()[end - 1] ^= std::byte{0x80};
  tensor = ValueAccess::make(Kind::tensor, make_ref<const TensorBody>(Buffer(copy.buffer()), copy.dtype(),
                                                                      copy.shape(), Shape(), traits));
}

std::vector<Value> take_items(Value& value) {
  if (ValueAccess::tag(value) == Tag::pickled) throw_mismatch("a list, tuple or set", value);
  const auto items = value.items();
  if (ValueAccess::unique(value)) return std::move(ValueAccess::sequence(value).items);
  return {items.begin(), items.end()};
}

std::vector<Value> take_items(Value& value, std::size_t count) {
  if ((value.kind() != Kind::list && value.kind() != Kind::tuple) || value.items().size() != count) {
    throw_mismatch(fmt::format("a tuple or list of length {}", count), value);
  }
  return take_items(value);
}

std::vector<Value::Entry> take_entries(Value& value) {
  const auto entries = value.entries();
  if (ValueAccess::unique(value)) return std::move(ValueAccess::dict(value).entries);
  return {entries.begin(), entries.end()};
}

Value to_key(Value value) {
  const Kind kind = value.kind();
  if (kind != Kind::list && kind != Kind::tuple && kind != Kind::set) return value;
  std::vector<Value> items = take_items(value);
  for (Value& item : items) item = to_key(std::move(item));
  return kind == Kind::set ? Value::frozenset(std::move(items)) : Value::tuple(std::move(items));
}

}  // namespace tensorcall::detail
