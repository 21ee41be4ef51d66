// Turns a typed function into one that takes and answers with Values.
#pragma once

#include <cstddef>
#include <exception>
#include <functional>
#include <memory>
#include <tuple>
#include <type_traits>
#include <utility>

#include <tensorcall/convert.h>
#include <tensorcall/detail/export.h>
#include <tensorcall/future.h>
#include <tensorcall/reference.h>
#include <tensorcall/responder.h>
#include <tensorcall/stream.h>

namespace tensorcall::detail {

class TENSORCALL_API Handler {
 public:
  // The last two are those of a served class.
  enum class Role : std::uint8_t { function, method, concurrent_method };

  virtual ~Handler() = default;
  // Consumes the arguments. Throws WrongArgumentsError only if the function did not run; what the function
  // itself throws goes to the invocation.
  virtual void invoke(Values& arguments, Invocation& invocation) = 0;
  // Whether it reads what only Python can: keyword arguments, and arguments that were pickled together.
  virtual bool is_python() const noexcept { return false; }

  // Set before it is served. Unless the id is 0, its first argument is an object of that class.
  Role role = Role::function;
  std::uint64_t class_id = 0;
};

template <class T>
inline constexpr bool kIsGenerator = false;
template <class T>
inline constexpr bool kIsGenerator<Generator<T>> = true;

inline std::uint64_t class_of_first(const void* /*parameters*/) noexcept { return 0; }
template <class T, class... Others>
std::uint64_t class_of_first(const std::tuple<Object<T>, Others...>* /*parameters*/) noexcept {
  return class_id<T>();
}

[[noreturn]] TENSORCALL_API void throw_wrong_count(std::size_t expected, std::size_t given);
[[noreturn]] TENSORCALL_API void throw_wrong_argument(std::size_t index, const std::exception& mismatch);

// `Reply` is the Responder that the function takes first, or void.
template <class F, class Result, class Reply, class... Parameters>
class TypedHandler final : public Handler {
 public:
  explicit TypedHandler(F function) : function_(std::move(function)) {
    class_id = class_of_first(static_cast<const Arguments*>(nullptr));
  }

  void invoke(Values& values, Invocation& invocation) override {
    if (values.size() != sizeof...(Parameters)) throw_wrong_count(sizeof...(Parameters), values.size());
    Arguments arguments = convert(values, std::index_sequence_for<Parameters...>());
    // The function now holds the only handles, so it may give its tensors away.
    values.clear();
    try {
      run(arguments, invocation);
    } catch (...) {
      invocation.fail(std::current_exception());
    }
  }

 private:
  using Arguments = std::tuple<std::decay_t<Parameters>...>;

  template <class T>
  static T convert_one(Values& values, std::size_t index) {
    try {
      return std::move(values[index]).template as<T>();
    } catch (const std::exception& mismatch) {
      throw_wrong_argument(index, mismatch);
    }
  }

  template <std::size_t... I>
  static Arguments convert([[maybe_unused]] Values& values, std::index_sequence<I...> /*indices*/) {
    return Arguments{convert_one<std::decay_t<Parameters>>(values, I)...};
  }

  template <class... Leading>
  Result call(Arguments& arguments, Leading... leading) {
    return std::apply(
        [&](auto&... each) -> Result {
          return function_(std::move(leading)..., std::forward<Parameters>(each)...);
        },
        arguments);
  }

  template <class Produce>
  static void answer(Invocation& invocation, Produce&& produce) {
    if constexpr (std::is_void_v<decltype(produce())>) {
      produce();
      invocation.reply(Value(), Guard::none);
    } else {
      invocation.reply(to_value(produce()), Guard::none);
    }
  }

  void run(Arguments& arguments, Invocation& invocation) {
    if constexpr (!std::is_void_v<Reply>) {
      static_assert(std::is_void_v<Result>, "a handler that takes a Responder returns void");
      call(arguments, Reply(Ref<Invocation>::to(invocation)));
    } else if constexpr (kIsGenerator<Result>) {
      auto kept = std::make_shared<Arguments>(std::move(arguments));
      Result generator = call(*kept);
      std::move(generator).start(invocation, std::move(kept));
    } else if constexpr (FutureTraits<Result>::kIsFuture) {
      if (role == Role::method) invocation.keep_turns();
      // A coroutine may refer to its arguments until it ends.
      auto kept = std::make_unique<Arguments>(std::move(arguments));
      Result future = call(*kept);
      future.then([kept = std::move(kept), later = Ref<Invocation>::to(invocation)](Result done) {
        try {
          answer(*later, [&] { return done.get(); });
        } catch (...) {
          later->fail(std::current_exception());
        }
      });
    } else {
      answer(invocation, [&]() -> Result { return call(arguments); });
    }
  }

  F function_;
};

template <class F, class Signature>
struct HandlerFor;

template <class F, class Result, class... Parameters>
struct HandlerFor<F, std::function<Result(Parameters...)>> {
  using Type = TypedHandler<F, Result, void, Parameters...>;
};

template <class F, class Result, class T, class... Parameters>
struct HandlerFor<F, std::function<Result(Responder<T>, Parameters...)>> {
  using Type = TypedHandler<F, Result, Responder<T>, Parameters...>;
};

// std::function's deduction guides find the signature; no std::function is made.
template <class F>
std::unique_ptr<Handler> make_handler(F function) {
  using Signature = decltype(std::function(std::declval<F>()));
  return std::make_unique<typename HandlerFor<F, Signature>::Type>(std::move(function));
}

}  // namespace tensorcall::detail
