// Values that stay on one agent, their owner, while others refer to them. docs/references.md has the rules.
// Different copies of a Reference or an Object may be used from different threads.
#pragma once

#include <compare>
#include <cstdint>
#include <typeinfo>
#include <utility>

#include <tensorcall/convert.h>
#include <tensorcall/detail/export.h>
#include <tensorcall/value.h>

namespace tensorcall {
namespace detail {

// The function that every agent serves for `fetch`.
inline constexpr std::string_view kFetch = "tensorcall:fetch";

class Invocation;

struct ReferenceId {
  // Incarnations. The creator is whoever called `remote` or `keep`, and it counts the numbers from 1.
  std::uint64_t owner = 0;
  std::uint64_t creator = 0;
  std::uint64_t number = 0;

  // Tells the values of one owner apart. It is odd, and so never 0.
  std::uint64_t hash() const noexcept { return (creator + number * 0x9e3779b97f4a7c15) << 1 | 1; }

  // NOLINTNEXTLINE(modernize-use-nullptr): it sees the compiler's own comparisons with 0.
  friend auto operator<=>(const ReferenceId&, const ReferenceId&) = default;
};

struct TENSORCALL_API ReferenceBody : Counted {
  ReferenceBody(const ReferenceId& id, int owner_rank) noexcept : id(id), owner_rank(owner_rank) {}

  // The value must be of that kind.
  static const ReferenceBody& in(const Value& reference) noexcept {
    return ValueAccess::body<ReferenceBody>(reference);
  }

  const ReferenceId id;
  const int owner_rank;
};

struct TENSORCALL_API ObjectBody : Counted {
  // Answers a `fetch`. Throws SerializationError if there is nothing to send.
  virtual void fetch(Invocation& invocation) const;
  // The ids of its class and of that one's bases, in the order in which methods are looked up.
  virtual std::span<const std::uint64_t> classes() const noexcept = 0;
  virtual std::string class_name() const = 0;
};

template <class T>
const std::uint64_t& class_id() noexcept {
  static const std::uint64_t kId = typeid(T).hash_code();
  return kId;
}

TENSORCALL_API std::string name_of_class(const std::type_info& type);
[[noreturn]] TENSORCALL_API void throw_wrong_object(const std::type_info& expected, const Value& found);

}  // namespace detail

// Keeps a value alive on its owner. It can be an argument or a result, at any depth, and can take the place
// of a peer: the function then runs on the owner, with the value as its first argument. It may outlive its
// agent.
class TENSORCALL_API Reference {
 public:
  // Refers to nothing.
  Reference() = default;

  explicit operator bool() const noexcept { return !value_.is_none(); }
  // Both throw UsageError if it refers to nothing. `owner` returns the owner's rank.
  int owner() const { return detail::ReferenceBody::in(value()).owner_rank; }
  operator Value() const { return value(); }

  // Whether both refer to the same value.
  friend bool operator==(const Reference& a, const Reference& b) { return a.value_ == b.value_; }

 private:
  friend class Peer;
  friend struct Converter<Reference>;

  explicit Reference(Value value) noexcept : value_(std::move(value)) {}
  const Value& value() const;

  Value value_;
};

// An instance of any class, as the value of a Reference. Return one from a function that is called with
// `remote`, and take one as the first parameter of its methods. It cannot be sent or fetched. Copies share
// the instance, and nothing guards that against concurrent calls.
template <class T>
class Object {
 public:
  template <class... Args>
  static Object make(Args&&... args) {
    return Object(detail::ValueAccess::make(Value::Kind::object,
                                            detail::make_ref<const Body>(std::forward<Args>(args)...)));
  }

  T& operator*() const noexcept { return detail::ValueAccess::body<Body>(value_).instance; }
  T* operator->() const noexcept { return &**this; }

 private:
  friend struct Converter<Object>;

  struct Body final : detail::ObjectBody {
    template <class... Args>
    explicit Body(Args&&... args) : instance(std::forward<Args>(args)...) {}

    std::span<const std::uint64_t> classes() const noexcept override { return {&detail::class_id<T>(), 1}; }
    std::string class_name() const override { return detail::name_of_class(typeid(T)); }

    mutable T instance;
  };

  explicit Object(Value value) noexcept : value_(std::move(value)) {}

  Value value_;
};

template <>
struct Converter<Reference> {
  static Value to_value(const Reference& reference) { return reference; }
  static Reference from_value(Value&& value) {
    if (detail::ValueAccess::tag(value) == detail::Tag::actor && value.items().size() == 1)
      value = Value(value.items()[0]);
    if (value.kind() != Value::Kind::reference) detail::throw_mismatch("a reference", value);
    return Reference(std::move(value));
  }
};

template <class T>
struct Converter<Object<T>> {
  static Value to_value(Object<T> object) noexcept { return std::move(object.value_); }
  static Object<T> from_value(Value&& value) {
    if (value.kind() != Value::Kind::object ||
        typeid(detail::ValueAccess::body<detail::ObjectBody>(value)) != typeid(typename Object<T>::Body)) {
      detail::throw_wrong_object(typeid(T), value);
    }
    return Object<T>(std::move(value));
  }
};

}  // namespace tensorcall
