// Actors: objects of a served class, whose methods run one at a time on their owner. docs/services.md has the
// rules.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <string_view>
#include <type_traits>
#include <utility>

#include <tensorcall/detail/handler.h>
#include <tensorcall/reference.h>

namespace tensorcall {

// A handle to an object on another agent. Use it in place of a peer to call the object's served methods. You
// can send it in calls, and it keeps the object alive as a Reference does. `T` only lets the compiler check
// the calls, and is void for a class in Python.
template <class T = void>
class Actor {
 public:
  // Refers to nothing.
  Actor() = default;
  explicit Actor(Reference reference) noexcept : reference_(std::move(reference)) {}

  const Reference& reference() const noexcept { return reference_; }

  friend bool operator==(const Actor&, const Actor&) = default;

 private:
  Reference reference_;
};

template <class T>
struct Converter<Actor<T>> {
  static Value to_value(const Actor<T>& actor) {
    return detail::ValueAccess::tagged(detail::Tag::actor, {actor.reference()});
  }
  static Actor<T> from_value(Value&& value) { return Actor<T>(std::move(value).as<Reference>()); }
};

// The options of `serve_class`.
struct ClassOptions {
  // Lets any number of calls run on an object at once.
  bool concurrent = false;
};

namespace detail {

// What a caller gets of a function that returns `Returned`.
template <class Returned>
struct Delivered {
  using Type = typename FutureTraits<std::decay_t<Returned>>::Result;
};
template <class T>
struct Delivered<Generator<T>> {
  using Type = T;
};

// A method as its callers see it.
template <class Delivers, class... Parameters>
struct Interface {
  using Result = Delivers;

  static std::array<Value, sizeof...(Parameters)> pack(std::decay_t<Parameters>... arguments) {
    return {to_value(std::move(arguments))...};
  }
};

template <class Owner, class Returned, class... Parameters>
struct Signature : Interface<typename Delivered<Returned>::Type, Parameters...> {
  using Class = Owner;

  template <class T, auto kPointer>
  static Returned invoke(const Object<T>& self, Parameters... arguments) {
    return std::invoke(kPointer, *self, std::forward<Parameters>(arguments)...);
  }
};

template <class Owner, class Result, class... Parameters>
struct Signature<Owner, void, Responder<Result>, Parameters...> : Interface<Result, Parameters...> {
  using Class = Owner;

  template <class T, auto kPointer>
  static void invoke(Responder<Result> responder, const Object<T>& self, Parameters... arguments) {
    std::invoke(kPointer, *self, std::move(responder), std::forward<Parameters>(arguments)...);
  }
};

template <class Owner, class Returned, class... Parameters>
Signature<Owner, Returned, Parameters...> signature_of(Returned (Owner::*)(Parameters...));
template <class Owner, class Returned, class... Parameters>
Signature<Owner, Returned, Parameters...> signature_of(Returned (Owner::*)(Parameters...) const);

// From `Engine` or `Engine(std::string)`.
template <class T>
struct Constructor : Constructor<T()> {};
template <class T, class... Parameters>
struct Constructor<T(Parameters...)> {
  using Class = T;

  static Object<T> invoke(Parameters... arguments) {
    return Object<T>::make(std::forward<Parameters>(arguments)...);
  }
};

}  // namespace detail

// The name by which a method is served, with its types: `constexpr tc::Method<&Engine::load> kLoad{"load"}`.
// Owners and callers share it, so the compiler checks each call.
template <auto kPointer>
struct Method {
  using Signature = decltype(detail::signature_of(kPointer));
  using Result = typename Signature::Result;

  std::string_view name;
};

namespace detail {

template <class T, auto kPointer>
concept Has = std::is_base_of_v<typename Method<kPointer>::Signature::Class, T>;

template <class T, auto kPointer>
std::unique_ptr<Handler> make_method_handler(const ClassOptions& options) {
  std::unique_ptr<Handler> handler = make_handler(&Method<kPointer>::Signature::template invoke<T, kPointer>);
  handler->role = options.concurrent ? Handler::Role::concurrent_method : Handler::Role::method;
  return handler;
}

}  // namespace detail
}  // namespace tensorcall
