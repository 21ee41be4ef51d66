// What a Python Future waits on: a call's reply, or a step that was chained to one.
#pragma once

#include <memory>
#include <optional>

#include <tensorcall/detail/pending.h>
#include <tensorcall/error.h>

#include "python/native/convert/values.h"
#include "python/native/gil_task_queue.h"

namespace tensorcall::python {

// Raises the handler's own exception, if the receiver can rebuild that.
[[noreturn]] void raise_rebuilt(const RemoteError& error, const Receiver& receiver);

// How a call ended. It is taken without the GIL, and delivered with it.
class TakenReply {
 public:
  // Decodes the reply, if the call is ready.
  void take(detail::Ref<detail::Pending> call);
  // Returns the result, or raises the error. `into` is as for `to_python`.
  nb::object deliver(const Receiver& receiver, nb::handle into) const;

 private:
  detail::Ref<detail::Pending> call_;
  Value result_;
  std::optional<RemoteError> error_;
};

// Needs the GIL.
class Pending {
 public:
  Pending(detail::Ref<detail::Pending> state, const Receiver& receiver, std::shared_ptr<GilTaskQueue> urgent,
          nb::object into = {});
  Pending(Pending&&) noexcept = default;
  Pending& operator=(Pending&&) = delete;
  ~Pending();

  bool wait(Duration timeout);
  // For a call that is ready, and one thread at a time. It can be repeated if Ctrl-C ends it.
  nb::object take();
  // Calls `function` on one of the agent's threads once this is ready. There may be any number. An urgent
  // one must be quick, and runs even while the handlers are at their cap.
  void on_ready(nb::object function, bool urgent);

  // For reports of who waits for whom: the current thread waits for it outside the core, or the current
  // coroutine awaits it. False takes that back.
  void mark_blocked(bool is_blocked);
  void mark_awaited(bool is_awaited);

  // Returns whether that has ended the call.
  bool cancel();

  // A step that belongs to the same agent, and is ready when `finish` is called on it.
  Pending next_step() const;
  void finish();

 private:
  class Callbacks;

  void require_own_process() const;

  detail::Ref<detail::Pending> state_;
  std::shared_ptr<GilTaskQueue> urgent_;
  std::shared_ptr<Callbacks> callbacks_;
  std::optional<TakenReply> reply_;
  Receiver receiver_;
  nb::object classes_;
  nb::object into_;
};

void bind_pending(nb::module_& module);

}  // namespace tensorcall::python
