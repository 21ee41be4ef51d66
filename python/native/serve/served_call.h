// What a Python handler can learn about its call. A plain handler's is known by its thread, and a coroutine's
// by a context variable. Needs the GIL.
#pragma once

#include <optional>

#include "python/native/gil.h"
#include "rpc/server/answer.h"

namespace tensorcall::python {

class ServedCall {
 public:
  // Makes a call the current thread's.
  class OnThread {
   public:
    explicit OnThread(detail::Invocation& invocation) noexcept;
    OnThread(const OnThread&) = delete;
    OnThread& operator=(const OnThread&) = delete;
    ~OnThread();
  };

  // The scope of a call that a coroutine handler may be making. If that blocks, it ends by the handler's
  // deadline. The core sees to plain handlers.
  class Nesting {
   public:
    Nesting();
    // Without the GIL. The handler is about to wait for the call, which may need the credit that it holds.
    void free_credit() const noexcept {
      if (answer_ != nullptr) answer_->free_credit();
    }

   private:
    nb::object call_;
    rpc::Answer* answer_ = nullptr;
    std::optional<rpc::Answer::Serving> serving_;
  };

  // Null unless a plain handler is running.
  static rpc::Answer* on_this_thread() noexcept;
  // The key of the call whose coroutine, or a task of that, is running. Otherwise 0.
  static std::uint64_t key_in_context();
  // Throws UsageError outside a handler.
  static nb::object current();

  explicit ServedCall(detail::Invocation& invocation) noexcept
      : invocation_(detail::Ref<detail::Invocation>::to(invocation)) {}
  ServedCall(ServedCall&&) noexcept = default;
  ServedCall& operator=(ServedCall&&) = delete;
  ~ServedCall();

  // Makes it the call of the current context, on its event loop.
  static void enter_context(nb::handle call);

  bool cancelled() const noexcept { return invocation_->cancelled(); }
  std::optional<double> remaining() const noexcept;
  int caller() const noexcept { return invocation_->caller(); }

 private:
  detail::Ref<detail::Invocation> invocation_;
};

void bind_served_call(nb::module_& module);

}  // namespace tensorcall::python
