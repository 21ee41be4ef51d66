// What a Future waits on: a result that arrives once. Thread-safe.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>
#include <variant>

#include <tensorcall/detail/export.h>
#include <tensorcall/detail/lineage.h>
#include <tensorcall/detail/ref.h>
#include <tensorcall/options.h>
#include <tensorcall/value.h>

namespace tensorcall::rpc {
class RunTime;
}  // namespace tensorcall::rpc

namespace tensorcall::detail {

// Work for the agent's threads.
class TENSORCALL_API Task : public Recycled {
 public:
  virtual ~Task() = default;
  virtual void run() noexcept = 0;
  // Such a task runs wherever its result is finished, which may be under a lock.
  virtual bool only_posts_others() const noexcept { return false; }
  // In place of `run`, if no thread can be spared for it. Returns false if it must run all the same.
  virtual bool shed() noexcept { return false; }

  Task* next = nullptr;
  // That of its kind. If it is null, the scheduler counts it among continuations, or among its own tasks.
  rpc::RunTime* run_time = nullptr;
};

template <class F>
std::unique_ptr<Task> make_task(F function) {
  struct Closure final : Task {
    explicit Closure(F&& f) : function(std::move(f)) {}
    void run() noexcept override { function(); }
    F function;
  };
  return std::make_unique<Closure>(std::move(function));
}

class TENSORCALL_API Pending : public Counted {
 public:
  // Acquire: whoever sees the result as ready also sees the result.
  bool ready() const noexcept { return (state_.load(std::memory_order_acquire) & kReady) != 0; }

  // Whether a thread sleeps until it is ready, or a task waits for that. A hint.
  bool has_listener() const noexcept { return state_.load(std::memory_order_relaxed) > kReady; }

  // A forked child never gets a result that was not ready at the fork.
  const Lineage& lineage() const noexcept { return lineage_; }

  // Returns whether the result is ready.
  virtual bool wait(Duration timeout);
  // Nobody will wait for the result: views that were passed to the call must not be read again.
  virtual void abandon() noexcept {}
  // Returns whether that has ended a call.
  virtual bool cancel() noexcept { return false; }
  // Runs a task on the threads of the agent that this result comes from; without one, at once.
  virtual void execute(std::unique_ptr<Task> task) noexcept { task->run(); }
  // The start of the chain of continuations that leads to this result.
  virtual Pending& origin() noexcept { return *this; }

  // Executes `task` once the result is ready. At most one task.
  void on_ready(std::unique_ptr<Task> task) noexcept;
  // Marks the result ready. Called once, by a holder of a reference.
  void finish() noexcept;
  // Sleeps without helping the result along.
  bool sleep(Duration timeout) noexcept;

  void fail(std::exception_ptr error) noexcept {
    error_ = std::move(error);
    finish();
  }
  // Once it is ready.
  const std::exception_ptr& error() const noexcept { return error_; }
  // Lets go of the error, so that the thread that catches it is also the one that frees it.
  void rethrow() {
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  static constexpr std::uint32_t kReady = 1;
  static constexpr std::uint32_t kSleeper = 2;
  static constexpr std::uint32_t kTask = 4;

  std::atomic<std::uint32_t> state_{0};
  const Lineage lineage_;
  std::unique_ptr<Task> task_;
  std::exception_ptr error_;
};

// The reply to a call.
class TENSORCALL_API PendingReply : public Pending {
 public:
  // Decodes the reply, or throws the call's error.
  virtual Value take() = 0;
  // Throws a TypeError that names the call.
  [[noreturn]] virtual void reject(const std::exception& mismatch) const = 0;
};

// The result of a continuation or a coroutine.
template <class T>
class PendingResult final : public Pending {
 public:
  explicit PendingResult(Ref<Pending> source = {}) : source_(std::move(source)) {}

  void abandon() noexcept override {
    if (source_) source_->abandon();
  }
  bool cancel() noexcept override { return source_ && source_->cancel(); }
  void execute(std::unique_ptr<Task> task) noexcept override {
    source_ ? source_->execute(std::move(task)) : task->run();
  }
  Pending& origin() noexcept override { return source_ ? *source_ : *this; }

  template <class... V>
  void store(V&&... value) {
    value_.emplace(std::forward<V>(value)...);
  }

  // Finishes with what `produce` returns or throws.
  template <class F>
  void finish_with(F&& produce) noexcept {
    std::exception_ptr error;
    try {
      if constexpr (std::is_void_v<T>) {
        produce();
      } else {
        store(produce());
      }
    } catch (...) {
      error = std::current_exception();
    }
    fail(std::move(error));
  }

  static T take(Pending& pending) {
    pending.rethrow();
    if constexpr (!std::is_void_v<T>) return std::move(*static_cast<PendingResult&>(pending).value_);
  }

 private:
  // An origin, not the step before, so that a long chain keeps neither its past nor a deep stack.
  const Ref<Pending> source_;
  std::optional<std::conditional_t<std::is_void_v<T>, std::monostate, T>> value_;
};

}  // namespace tensorcall::detail
