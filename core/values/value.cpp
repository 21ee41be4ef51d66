#include <algorithm>
#include <array>
#include <cmath>

#include <tensorcall/convert.h>
#include <tensorcall/detail/value_access.h>
#include <tensorcall/error.h>
#include <tensorcall/reference.h>
#include <tensorcall/value.h>

namespace tensorcall {
namespace {

using Access = detail::ValueAccess;
using Kind = Value::Kind;

Value make_sequence(Kind kind, std::vector<Value> items) {
  return Access::make(kind, detail::make_ref<const detail::SequenceBody>(std::move(items)));
}

Value make_dict(Kind kind, std::vector<Value::Entry> entries, std::vector<Value::Entry> attributes) {
  Value value = Access::make(kind, detail::make_ref<const detail::DictBody>());
  Access::dict(value).entries = std::move(entries);
  Access::dict(value).attributes = std::move(attributes);
  return value;
}

const detail::DictBody& checked_dict(const Value& value) {
  if (value.kind() != Kind::dict && value.kind() != Kind::ordered_dict)
    detail::throw_mismatch("a dict", value);
  return Access::dict(value);
}

bool same_number(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

bool same_bytes(std::span<const std::byte> a, std::span<const std::byte> b) {
  return a.size() == b.size() && (a.empty() || std::memcmp(a.data(), b.data(), a.size()) == 0);
}

bool same_tensor(const Tensor& a, const Tensor& b) {
  if (a.dtype() != b.dtype() || a.shape() != b.shape() || a.device() != b.device()) return false;
  if (a.data() == b.data() && a.strides() == b.strides()) return true;
  if (!a.device().is_cpu()) return false;
  const auto row_major = [](const Tensor& tensor) {
    return tensor.is_contiguous() ? tensor : tensor.clone();
  };
  return same_bytes(row_major(a).buffer().bytes(), row_major(b).buffer().bytes());
}

// std::is_permutation compares some pairs twice, which takes exponential time for nested sets.
template <class T>
bool same_in_any_order(const std::vector<T>& a, const std::vector<T>& b) {
  if (a.size() != b.size()) return false;
  std::vector<const T*> others(b.size());
  std::transform(b.begin(), b.end(), others.begin(), [](const T& each) { return &each; });
  // Those before `unmatched` have their partner.
  auto unmatched = others.begin();
  for (const T& item : a) {
    const auto partner =
        std::find_if(unmatched, others.end(), [&](const T* other) { return *other == item; });
    if (partner == others.end()) return false;
    std::iter_swap(partner, unmatched++);
  }
  return true;
}

}  // namespace

void Bytes::throw_not_on_host() {
  throw UsageError("Bytes must be in host memory: send device memory as a Tensor");
}

Value::Value(Kind kind, std::span<const std::byte> bytes_to_copy) : kind_(kind) {
  if (bytes_to_copy.size() <= sizeof payload_.short_bytes) {
    short_size_ = static_cast<std::uint8_t>(bytes_to_copy.size());
    payload_ = {.short_bytes = {}};
    std::copy(bytes_to_copy.begin(), bytes_to_copy.end(), payload_.short_bytes);
  } else {
    Buffer copy = Buffer::copy_of(bytes_to_copy);
    payload_.range = {copy.data(), copy.size()};
    owner_ = std::move(copy).take_storage();
  }
}

Value Value::big_integer(std::span<const std::byte> digits) {
  const auto sign_of = [](std::byte digit) {
    return digit >= std::byte{0x80} ? std::byte{0xff} : std::byte{0};
  };
  // Dropping repeated sign bytes gives each number one representation.
  while (digits.size() > 1 && digits.back() == sign_of(digits[digits.size() - 2])) {
    digits = digits.first(digits.size() - 1);
  }
  if (digits.size() > sizeof(std::int64_t)) return {Kind::big_integer, digits};
  if (digits.empty()) return 0;
  std::int64_t number = sign_of(digits.back()) == std::byte{0} ? 0 : -1;
  std::memcpy(&number, digits.data(), digits.size());
  return number;
}

Value Value::bytearray(Bytes bytes) noexcept {
  Value value(std::move(bytes));
  value.kind_ = Kind::bytearray;
  return value;
}

Value Value::list(std::vector<Value> items) { return make_sequence(Kind::list, std::move(items)); }
Value Value::tuple(std::vector<Value> items) { return make_sequence(Kind::tuple, std::move(items)); }
Value Value::set(std::vector<Value> items) { return make_sequence(Kind::set, std::move(items)); }
Value Value::frozenset(std::vector<Value> items) { return make_sequence(Kind::frozenset, std::move(items)); }
Value Value::dict(std::vector<Entry> entries) { return make_dict(Kind::dict, std::move(entries), {}); }

Value Value::ordered_dict(std::vector<Entry> entries, std::vector<Entry> attributes) {
  return make_dict(Kind::ordered_dict, std::move(entries), std::move(attributes));
}

std::string_view Value::text() const {
  if (kind_ != Kind::text) detail::throw_mismatch("text", *this);
  const auto bytes = Access::bytes(*this);
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

std::span<const std::byte> Value::bytes() const {
  if (kind_ != Kind::bytes && kind_ != Kind::bytearray && kind_ != Kind::big_integer) {
    detail::throw_mismatch("bytes", *this);
  }
  return Access::bytes(*this);
}

std::span<const Value> Value::items() const {
  if (kind_ < Kind::list || kind_ > Kind::frozenset) detail::throw_mismatch("a list, tuple or set", *this);
  return Access::sequence(*this).items;
}

std::span<const Value::Entry> Value::entries() const { return checked_dict(*this).entries; }
std::span<const Value::Entry> Value::attributes() const { return checked_dict(*this).attributes; }

const Value* Value::find(const Value& key) const {
  // From the back: of two equal keys, Python keeps the later one's value.
  const auto all = entries();
  const auto found =
      std::find_if(all.rbegin(), all.rend(), [&](const Entry& each) { return each.first == key; });
  return found == all.rend() ? nullptr : &found->second;
}

bool operator==(const Value& a, const Value& b) {
  if (a.kind() != b.kind()) return false;
  switch (a.kind()) {
    case Kind::none:
      return true;
    case Kind::boolean:
    case Kind::integer:
      return Access::integer(a) == Access::integer(b);
    case Kind::real:
    case Kind::complex:
      return same_number(Access::number(a).real(), Access::number(b).real()) &&
             same_number(Access::number(a).imag(), Access::number(b).imag());
    case Kind::big_integer:
    case Kind::text:
    case Kind::bytes:
    case Kind::bytearray:
      return same_bytes(Access::bytes(a), Access::bytes(b));
    case Kind::tensor:
      return same_tensor(a.as<Tensor>(), b.as<Tensor>());
    case Kind::reference:
      return detail::ReferenceBody::in(a).id == detail::ReferenceBody::in(b).id;
    case Kind::object:
      return &Access::body<detail::Counted>(a) == &Access::body<detail::Counted>(b);
    case Kind::list:
    case Kind::tuple:
      return Access::sequence(a).items == Access::sequence(b).items;
    case Kind::set:
    case Kind::frozenset:
      return same_in_any_order(Access::sequence(a).items, Access::sequence(b).items);
    case Kind::dict:
      return same_in_any_order(Access::dict(a).entries, Access::dict(b).entries);
    case Kind::ordered_dict:
      return Access::dict(a).entries == Access::dict(b).entries &&
             same_in_any_order(Access::dict(a).attributes, Access::dict(b).attributes);
  }
  return false;
}

std::string_view to_string(Kind kind) noexcept {
  static constexpr std::array<std::string_view, 18> kNames = {
      "None",   "bool",      "int",    "int",  "float", "complex", "str",       "bytes", "bytearray",
      "Tensor", "Reference", "object", "list", "tuple", "set",     "frozenset", "dict",  "OrderedDict"};
  return kNames[static_cast<std::size_t>(kind)];
}

}  // namespace tensorcall
