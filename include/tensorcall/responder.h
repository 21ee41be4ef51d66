// Lets a handler answer after it has returned. Take a Responder as the first parameter, move it wherever
// the answer will come from, and use it once, from any thread.
#pragma once

#include <exception>
#include <type_traits>
#include <utility>

#include <tensorcall/convert.h>
#include <tensorcall/detail/ref.h>
#include <tensorcall/error.h>
#include <tensorcall/served_call.h>
#include <tensorcall/value.h>

namespace tensorcall {

template <class T = Value>
class Responder {
 public:
  Responder() = default;
  explicit Responder(detail::Ref<detail::Invocation> invocation) noexcept
      : invocation_(std::move(invocation)) {}
  Responder(Responder&&) noexcept = default;
  Responder& operator=(Responder&&) noexcept = default;
  // If it has not answered, the caller gets a RemoteError.
  ~Responder() = default;

  // Both send the result. Its memory is written or copied by the time they return.
  template <class Result = T>
  void reply(std::type_identity_t<Result> result) {
    const Value value = detail::to_value(std::move(result));
    take()->reply(value, detail::Guard::sender);
  }
  void reply() requires std::is_void_v<T> { take()->reply(Value(), detail::Guard::sender); }

  // The caller gets a RemoteError with this exception's type and text.
  void fail(const std::exception_ptr& error) { take()->fail(error); }

 private:
  detail::Ref<detail::Invocation> take() {
    if (!invocation_) throw UsageError("this responder is empty: it has answered already or was moved from");
    invocation_->lineage().require_own_process();
    return std::move(invocation_);
  }

  detail::Ref<detail::Invocation> invocation_;
};

}  // namespace tensorcall
