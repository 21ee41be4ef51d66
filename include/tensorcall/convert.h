// Conversions between C++ types and Values, used for every argument and result. To add a type:
//
//   template <>
//   struct tensorcall::Converter<Point> {
//     static Value to_value(const Point& p) { return Value::tuple({p.x, p.y}); }
//     static Point from_value(Value value) {
//       const auto [x, y] = std::move(value).as<std::pair<double, double>>();
//       return {x, y};
//     }
//   };
//
// Either function may be left out. `from_value` throws TypeError for a value that does not fit.
#pragma once

#include <array>
#include <complex>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include <tensorcall/detail/export.h>
#include <tensorcall/detail/value_access.h>
#include <tensorcall/error.h>
#include <tensorcall/tensor.h>
#include <tensorcall/value.h>

namespace tensorcall {

template <class T>
struct Converter {
  static_assert(sizeof(T) == 0, "this type cannot be sent: specialise tensorcall::Converter for it");
};

namespace detail {

template <class T>
Value to_value(T&& value) {
  return Value::from(std::forward<T>(value));
}

[[noreturn]] TENSORCALL_API void throw_mismatch(std::string_view expected, const Value& found);
// These rethrow the TypeError that is being handled, with one more step at the front of its path.
[[noreturn]] TENSORCALL_API void rethrow_at(const Value& index_or_key);
[[noreturn]] TENSORCALL_API void rethrow_in_key();

// The rare cases of numbers: returns the bits of an integer that lies in the range.
TENSORCALL_API std::uint64_t integer_in_range(const Value& value, std::int64_t min, std::uint64_t max);
TENSORCALL_API double real_from_integer(const Value& value);

// Replaces a conjugate view with a copy that holds the elements themselves.
TENSORCALL_API void resolve_conjugate(Value& tensor);

// The contents of a container: moved if nothing else shares them, and otherwise copied.
TENSORCALL_API std::vector<Value> take_items(Value& value);
TENSORCALL_API std::vector<Value> take_items(Value& value, std::size_t count);
TENSORCALL_API std::vector<Value::Entry> take_entries(Value& value);

// Python cannot hash lists and sets, so as keys they become tuples and frozensets.
TENSORCALL_API Value to_key(Value value);

template <class T, class Step>
T convert_at(Value& value, const Step& index_or_key) {
  try {
    return std::move(value).template as<T>();
  } catch (const TypeError&) {
    rethrow_at(index_or_key);
  }
}

// Moves from the element if `Container` is an rvalue.
template <class Container, class T, class Element>
Value element_to_value(Element& element) {
  if constexpr (std::is_lvalue_reference_v<Container>) {
    return Converter<T>::to_value(std::as_const(element));
  } else {
    return Converter<T>::to_value(std::move(element));
  }
}

template <class T>
struct ToValue {
  static Value to_value(T value) { return Value(std::move(value)); }
};

template <class T>
struct ToList {
  template <class Container>
  static Value to_value(Container&& container) {
    std::vector<Value> items;
    items.reserve(container.size());
    for (auto&& item : container) items.push_back(element_to_value<Container, T>(item));
    return Value::list(std::move(items));
  }
};

template <class Result, class... T>
struct TupleConverter {
  template <class Tuple>
  static Value to_value(Tuple&& tuple) {
    std::vector<Value> items;
    items.reserve(sizeof...(T));
    std::apply([&](auto&... each) { (items.push_back(element_to_value<Tuple, std::decay_t<T>>(each)), ...); },
               tuple);
    return Value::tuple(std::move(items));
  }
  static Result from_value(Value&& value) {
    std::vector<Value> items = take_items(value, sizeof...(T));
    return [&]<std::size_t... I>(std::index_sequence<I...>) {
      return Result{convert_at<std::decay_t<T>>(items[I], I)...};
    }
    (std::index_sequence_for<T...>());
  }
};

// Maps and sets are recognised by their members, so that their headers need not be included here.
template <class T>
concept MapLike = requires(T map, typename T::key_type key, typename T::mapped_type value) {
  map.insert_or_assign(std::move(key), std::move(value));
};

template <class T>
concept SetLike = std::same_as<typename T::key_type, typename T::value_type> &&
    requires(T set, typename T::key_type key) {
  set.insert(std::move(key)).second;
};

}  // namespace detail

template <>
struct Converter<Value> : detail::ToValue<Value> {
  static Value from_value(Value&& value) noexcept { return std::move(value); }
};

template <>
struct Converter<bool> : detail::ToValue<bool> {
  static bool from_value(const Value& value) {
    if (value.kind() != Value::Kind::boolean) detail::throw_mismatch("a bool", value);
    return detail::ValueAccess::integer(value) != 0;
  }
};

template <std::integral T>
struct Converter<T> : detail::ToValue<T> {
  static T from_value(const Value& value) {
    constexpr auto kMin = std::int64_t{std::numeric_limits<T>::min()};
    constexpr auto kMax = std::uint64_t{std::numeric_limits<T>::max()};
    if (value.kind() == Value::Kind::integer) {
      const std::int64_t number = detail::ValueAccess::integer(value);
      if (number >= kMin && std::cmp_less_equal(number, kMax)) return static_cast<T>(number);
    }
    return static_cast<T>(detail::integer_in_range(value, kMin, kMax));
  }
};

template <std::floating_point T>
struct Converter<T> : detail::ToValue<T> {
  static T from_value(const Value& value) {
    return static_cast<T>(value.kind() == Value::Kind::real ? detail::ValueAccess::number(value).real()
                                                            : detail::real_from_integer(value));
  }
};

template <std::floating_point T>
struct Converter<std::complex<T>> : detail::ToValue<std::complex<T>> {
  static std::complex<T> from_value(const Value& value) {
    if (value.kind() == Value::Kind::complex) return std::complex<T>(detail::ValueAccess::number(value));
    return Converter<T>::from_value(value);
  }
};

// An enum travels as its number.
template <class T>
requires std::is_enum_v<T>
struct Converter<T> {
  static Value to_value(T value) { return static_cast<std::underlying_type_t<T>>(value); }
  static T from_value(const Value& value) {
    return static_cast<T>(Converter<std::underlying_type_t<T>>::from_value(value));
  }
};

template <>
struct Converter<std::string> : detail::ToValue<std::string_view> {
  static std::string from_value(const Value& value) { return std::string(value.text()); }
};

// These can only be sent: nothing would keep a received one alive.
template <>
struct Converter<std::string_view> : detail::ToValue<std::string_view> {};
template <>
struct Converter<const char*> : detail::ToValue<std::string_view> {};
template <>
struct Converter<char*> : detail::ToValue<std::string_view> {};

template <>
struct Converter<Bytes> : detail::ToValue<Bytes> {
  static Bytes from_value(Value&& value) {
    if (value.kind() != Value::Kind::bytes && value.kind() != Value::Kind::bytearray) {
      detail::throw_mismatch("bytes", value);
    }
    return Bytes(detail::ValueAccess::buffer(std::move(value)));
  }
};

template <>
struct Converter<Tensor> : detail::ToValue<Tensor> {
  static Tensor from_value(Value&& value) {
    if (value.kind() != Value::Kind::tensor) detail::throw_mismatch("a tensor", value);
    if ((detail::ValueAccess::tensor(value).traits & detail::kConjugate) != 0)
      detail::resolve_conjugate(value);
    return detail::ValueAccess::take_tensor(value);
  }
};

template <>
struct Converter<std::nullopt_t> {
  static Value to_value(std::nullopt_t /*none*/) noexcept { return {}; }
};

template <class T>
struct Converter<std::optional<T>> {
  template <class Optional>
  static Value to_value(Optional&& optional) {
    return optional ? detail::element_to_value<Optional, T>(*optional) : Value();
  }
  static std::optional<T> from_value(Value&& value) {
    if (value.is_none()) return std::nullopt;
    return std::move(value).template as<T>();
  }
};

template <class T, class Allocator>
struct Converter<std::vector<T, Allocator>> : detail::ToList<T> {
  static std::vector<T, Allocator> from_value(Value&& value) {
    std::vector<Value> items = detail::take_items(value);
    std::vector<T, Allocator> result;
    result.reserve(items.size());
    for (Value& item : items) result.push_back(detail::convert_at<T>(item, result.size()));
    return result;
  }
};

template <class T, std::size_t N>
struct Converter<std::array<T, N>> : detail::ToList<T> {
  static std::array<T, N> from_value(Value&& value) {
    std::vector<Value> items = detail::take_items(value, N);
    std::array<T, N> result{};
    for (std::size_t i = 0; i != N; ++i) result[i] = detail::convert_at<T>(items[i], i);
    return result;
  }
};

template <>
struct Converter<Shape> : detail::ToList<std::int64_t> {
  static Shape from_value(Value&& value) { return std::move(value).as<std::vector<std::int64_t>>(); }
};

template <class A, class B>
struct Converter<std::pair<A, B>> : detail::TupleConverter<std::pair<A, B>, A, B> {};

template <class... T>
struct Converter<std::tuple<T...>> : detail::TupleConverter<std::tuple<T...>, T...> {};

template <detail::MapLike T>
struct Converter<T> {
  template <class Map>
  static Value to_value(Map&& map) {
    std::vector<Value::Entry> entries;
    entries.reserve(map.size());
    for (auto&& [key, mapped] : map) {
      entries.emplace_back(detail::to_key(Value::from(key)),
                           detail::element_to_value<Map, typename T::mapped_type>(mapped));
    }
    return Value::dict(std::move(entries));
  }
  static T from_value(Value&& value) {
    T result;
    for (auto& [key, mapped] : detail::take_entries(value)) {
      auto converted = detail::convert_at<typename T::mapped_type>(mapped, key);
      result.insert_or_assign(convert_key(key), std::move(converted));
    }
    return result;
  }

 private:
  static typename T::key_type convert_key(Value& key) {
    try {
      return std::move(key).template as<typename T::key_type>();
    } catch (const TypeError&) {
      detail::rethrow_in_key();
    }
  }
};

template <detail::SetLike T>
struct Converter<T> {
  static Value to_value(const T& set) {
    std::vector<Value> items;
    items.reserve(set.size());
    for (const auto& item : set) items.push_back(detail::to_key(Value::from(item)));
    return Value::set(std::move(items));
  }
  static T from_value(Value&& value) {
    T result;
    std::size_t index = 0;
    for (Value& item : detail::take_items(value)) {
      result.insert(detail::convert_at<typename T::key_type>(item, index++));
    }
    return result;
  }
};

}  // namespace tensorcall
