// A result that is on its way: block for it, chain a function to it, or co_await it.
// A Future has one owner, and `get`, `then` and `co_await` each consume it.
#pragma once

#include <coroutine>
#include <exception>
#include <type_traits>
#include <utility>

#include <tensorcall/convert.h>
#include <tensorcall/detail/pending.h>
#include <tensorcall/error.h>

namespace tensorcall {

template <class T>
class Future;

namespace detail {

template <class T>
struct FutureTraits {
  static constexpr bool kIsFuture = false;
  using Result = T;
};

template <class T>
struct FutureTraits<Future<T>> {
  static constexpr bool kIsFuture = true;
  using Result = T;
};

template <class T>
struct Promise;

template <class T>
T take_reply(Pending& pending) {
  auto& reply = static_cast<PendingReply&>(pending);
  [[maybe_unused]] Value value = reply.take();
  if constexpr (!std::is_void_v<T>) {
    try {
      return std::move(value).template as<T>();
    } catch (const TypeError& mismatch) {
      reply.reject(mismatch);
      throw;
    }
  }
}

// Gives a continuation the result if it takes that, and otherwise the ready future.
template <class F, class T>
auto continue_with(F& function, Future<T>& future) {
  if constexpr (std::is_void_v<T> && std::is_invocable_v<F&>) {
    future.get();
    return function();
  } else if constexpr (std::is_invocable_v<F&, T>) {
    return function(future.get());
  } else {
    return function(std::move(future));
  }
}

}  // namespace detail

template <class T = Value>
class Future {
 public:
  // A coroutine may return a Future. It starts at once, and resumes on the agent's threads.
  using promise_type = detail::Promise<T>;

  Future() = default;
  Future(detail::Ref<detail::Pending> pending, T (*take)(detail::Pending&)) noexcept
      : pending_(std::move(pending)), take_(take) {}
  Future(Future&&) noexcept = default;
  Future& operator=(Future&& other) noexcept {
    Future old(std::exchange(pending_, std::move(other.pending_)), std::exchange(take_, other.take_));
    return *this;
  }
  // Does not cancel the call. Views among its arguments are copied if they are still needed.
  ~Future() {
    if (pending_ && !pending_->ready()) pending_->abandon();
  }

  // False once the future is consumed.
  bool valid() const noexcept { return static_cast<bool>(pending_); }
  // Whether the call has ended, with a result or an error.
  bool ready() const { return pending().ready(); }
  // Waits for up to `timeout`, and returns whether the call has ended. A timeout does not end the call.
  bool wait(Duration timeout = kNoTimeout) const { return ready() || pending_->wait(timeout); }

  // Ends the call with a CancelledError and returns true, unless it has already ended. If the callee learns
  // of it in time, the handler does not start. A running handler sees it in `ServedCall::cancelled`. After
  // `then`, this cancels the call at the start of the chain. A coroutine cannot be cancelled.
  bool cancel() const { return !ready() && pending_->cancel(); }

  // Waits, then returns the result or throws its error.
  T get() {
    wait();
    const detail::Ref<detail::Pending> done = std::move(pending_);
    return take_(*done);
  }

  // Runs `function` on one of the agent's threads when the result is ready, and returns a future of what
  // it returns (or of that future's result). A function that takes a T is skipped on an error, which
  // passes on. One that takes a Future<T> always runs. A coroutine's future belongs to no agent: its
  // continuation runs where the coroutine ends, or at once if it has ended.
  template <class F>
  auto then(F function) {
    using Returned = detail::FutureTraits<decltype(detail::continue_with(function, *this))>;
    using Next = detail::PendingResult<typename Returned::Result>;
    auto next = detail::make_ref<Next>(detail::Ref<detail::Pending>::to(pending().origin()));
    when_ready([next, function = std::move(function)](Future& self) mutable {
      if constexpr (Returned::kIsFuture) {
        try {
          detail::continue_with(function, self).when_ready([next](auto& inner) {
            next->finish_with([&] { return inner.get(); });
          });
        } catch (...) {
          next->fail(std::current_exception());
        }
      } else {
        next->finish_with([&] { return detail::continue_with(function, self); });
      }
    });
    return Future<typename Returned::Result>(std::move(next), &Next::take);
  }

  bool await_ready() const { return ready(); }
  void await_suspend(std::coroutine_handle<> coroutine) {
    // The coroutine may resume, and destroy this future, before on_ready returns.
    const auto keep = pending_;
    keep->on_ready(detail::make_task([coroutine] { coroutine.resume(); }));
  }
  T await_resume() { return get(); }

 private:
  template <class>
  friend class Future;

  detail::Pending& pending() const {
    if (!pending_) throw UsageError("this future is empty: get, then and co_await each consume a future");
    if (pending_->lineage().forked() && !pending_->ready()) detail::throw_forked();
    return *pending_;
  }

  template <class F>
  void when_ready(F function) {
    const auto keep = detail::Ref<detail::Pending>::to(pending());
    keep->on_ready(detail::make_task(
        [self = std::move(*this), function = std::move(function)]() mutable { function(self); }));
  }

  detail::Ref<detail::Pending> pending_;
  T (*take_)(detail::Pending&) = nullptr;
};

namespace detail {

template <class T>
struct PromiseBase {
  PromiseBase() = default;
  PromiseBase(const PromiseBase&) = delete;
  PromiseBase& operator=(const PromiseBase&) = delete;
  // The coroutine's locals are gone by now, so whoever waits may free what they referred to.
  ~PromiseBase() { result->fail(std::move(error)); }

  Future<T> get_return_object() { return {result, &PendingResult<T>::take}; }
  std::suspend_never initial_suspend() noexcept { return {}; }
  std::suspend_never final_suspend() noexcept { return {}; }
  void unhandled_exception() noexcept { error = std::current_exception(); }

  Ref<PendingResult<T>> result = make_ref<PendingResult<T>>();
  std::exception_ptr error;
};

template <class T>
struct Promise : PromiseBase<T> {
  void return_value(T value) { this->result->store(std::move(value)); }
};

template <>
struct Promise<void> : PromiseBase<void> {
  void return_void() noexcept {}
};

}  // namespace detail
}  // namespace tensorcall
