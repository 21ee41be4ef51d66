// Streams: a served function that is a generator, and its items as the caller takes them. docs/services.md
// has the rules.
#pragma once

#include <coroutine>
#include <cstdint>
#include <exception>
#include <iterator>
#include <memory>
#include <optional>
#include <utility>

#include <tensorcall/convert.h>
#include <tensorcall/future.h>
#include <tensorcall/served_call.h>

namespace tensorcall {
namespace detail {

// The consumer's end of a stream. Thread-safe. The stream is closed when the last reference goes.
class TENSORCALL_API ItemSource : public Counted {
 public:
  enum class Found : std::uint8_t { item, nothing_yet, end };

  // Throws the stream's error in its place, once.
  virtual Found take(Value& item) = 0;
  // Both wait until `take` has something to say, unless another thread takes that first.
  virtual void wait() = 0;
  virtual Ref<Pending> when_ready() = 0;
  virtual void close() noexcept = 0;
  // Throws a TypeError that names the call.
  [[noreturn]] virtual void reject(const std::exception& mismatch) const = 0;
};

}  // namespace detail

// What a served coroutine returns if it uses `co_yield`. It may `co_await` futures too. It runs a little
// ahead of its consumer, on the agent's threads, and is destroyed at a `co_yield` once the consumer has gone.
template <class T = Value>
class [[nodiscard]] Generator {
 public:
  struct promise_type;

  Generator(Generator&& other) noexcept : coroutine_(std::exchange(other.coroutine_, {})) {}
  Generator& operator=(Generator&&) = delete;
  ~Generator() {
    if (coroutine_) coroutine_.destroy();
  }

  // For the library. The coroutine may refer to `arguments` until it ends.
  void start(detail::Invocation& invocation, std::shared_ptr<void> arguments) && {
    if (!invocation.begin_stream()) return std::exchange(coroutine_, {}).destroy();
    invocation.keep_turns();
    coroutine_.promise().invocation = detail::Ref<detail::Invocation>::to(invocation);
    coroutine_.promise().arguments = std::move(arguments);
    std::exchange(coroutine_, {}).resume();
  }

 private:
  using Coroutine = std::coroutine_handle<promise_type>;

  struct Yield {
    bool await_ready() const noexcept { return next == detail::AfterItem::go_on; }
    void await_suspend(Coroutine coroutine) const {
      if (next == detail::AfterItem::stop) return coroutine.destroy();
      // The coroutine may go on, and end, before `pause` returns.
      const auto invocation = coroutine.promise().invocation;
      invocation->pause(detail::make_task([coroutine] {
        coroutine.promise().invocation->cancelled() ? coroutine.destroy() : coroutine.resume();
      }));
    }
    void await_resume() const noexcept {}

    detail::AfterItem next;
  };

  explicit Generator(Coroutine coroutine) noexcept : coroutine_(coroutine) {}

  Coroutine coroutine_;
};

template <class T>
struct Generator<T>::promise_type {
  promise_type() = default;
  promise_type(const promise_type&) = delete;
  promise_type& operator=(const promise_type&) = delete;
  // The coroutine's locals are gone by now, so its turns can end.
  ~promise_type() {
    if (invocation) error ? invocation->fail(error) : invocation->reply(Value(), detail::Guard::none);
  }

  Generator get_return_object() noexcept { return Generator(Coroutine::from_promise(*this)); }
  std::suspend_always initial_suspend() noexcept { return {}; }
  std::suspend_never final_suspend() noexcept { return {}; }
  Yield yield_value(T item) { return {invocation->send_item(detail::to_value(std::move(item)))}; }
  void return_void() noexcept {}
  void unhandled_exception() noexcept { error = std::current_exception(); }

  std::shared_ptr<void> arguments;
  detail::Ref<detail::Invocation> invocation;
  std::exception_ptr error;
};

// The items of one call, in order. Destroying it closes the stream.
template <class T = Value>
class [[nodiscard]] Stream {
 public:
  class Iterator;

  explicit Stream(detail::Ref<detail::ItemSource> source) noexcept : source_(std::move(source)) {}
  Stream(Stream&&) noexcept = default;
  Stream& operator=(Stream&& other) noexcept {
    Stream old(std::exchange(source_, std::move(other.source_)));
    return *this;
  }
  ~Stream() { close(); }

  // Waits for the next item, and returns nothing at the end. An error is thrown once, and ends the stream.
  std::optional<T> next() {
    Value item;
    Found found = Found::end;
    while (source_ && (found = source_->take(item)) == Found::nothing_yet) source_->wait();
    if (found == Found::end) return std::nullopt;
    return convert(*source_, std::move(item));
  }
  // The same as `next`, without blocking.
  Future<std::optional<T>> next_async() { return take_later(source_); }

  // Stops the generator, and drops the items that have not been taken. Any thread may call it.
  void close() noexcept {
    if (source_) source_->close();
  }

  // These let a range-based `for` loop take the items.
  Iterator begin() { return Iterator(*this); }
  std::default_sentinel_t end() const noexcept { return {}; }

 private:
  using Found = detail::ItemSource::Found;

  static T convert(detail::ItemSource& source, Value item) {
    try {
      return std::move(item).template as<T>();
    } catch (const TypeError& mismatch) {
      source.close();
      source.reject(mismatch);
      throw;
    }
  }

  static Future<std::optional<T>> take_later(detail::Ref<detail::ItemSource> source) {
    Value item;
    Found found = Found::end;
    while (source && (found = source->take(item)) == Found::nothing_yet) {
      Future<void> ready(source->when_ready(), &detail::PendingResult<void>::take);
      co_await ready;
    }
    if (found == Found::end) co_return std::nullopt;
    co_return convert(*source, std::move(item));
  }

  detail::Ref<detail::ItemSource> source_;
};

template <class T>
class Stream<T>::Iterator {
 public:
  using value_type = T;
  using difference_type = std::ptrdiff_t;

  explicit Iterator(Stream& stream) : stream_(&stream), item_(stream.next()) {}

  T& operator*() const noexcept { return *item_; }
  Iterator& operator++() {
    item_ = stream_->next();
    return *this;
  }
  void operator++(int) { ++*this; }
  bool operator==(std::default_sentinel_t /*end*/) const noexcept { return !item_; }

 private:
  Stream* stream_;
  mutable std::optional<T> item_;
};

}  // namespace tensorcall
