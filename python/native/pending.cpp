#include "python/native/pending.h"

#include <nanobind/stl/optional.h>

#include <mutex>
#include <vector>

#include "python/native/errors.h"
#include "python/native/options.h"
#include "python/native/serve/served_call.h"
#include "python/native/serve/thread_modes.h"
#include "rpc/client/call.h"
#include "rpc/engine.h"

namespace tensorcall::python {

using namespace nb::literals;

// A state takes one task. This is that task's list. Thread-safe, without the GIL.
class Pending::Callbacks {
 public:
  struct Trigger final : detail::Task {
    explicit Trigger(std::shared_ptr<Callbacks> list) noexcept : callbacks(std::move(list)) {}
    void run() noexcept override { callbacks->post_all(); }
    bool only_posts_others() const noexcept override { return true; }

    const std::shared_ptr<Callbacks> callbacks;
  };

  Callbacks(rpc::Scheduler& scheduler, std::shared_ptr<GilTaskQueue> urgent)
      : scheduler_(scheduler.shared_from_this()), urgent_(std::move(urgent)) {}

  void add(std::unique_ptr<detail::Task> task, bool urgent) {
    std::unique_lock lock(mutex_);
    waiting_.emplace_back(std::move(task), urgent);
    if (!is_due_) return;
    lock.unlock();
    post_all();
  }

 private:
  void post_all() noexcept {
    std::unique_lock lock(mutex_);
    is_due_ = true;
    auto due = std::exchange(waiting_, {});
    lock.unlock();
    for (auto& [task, urgent] : due)
      urgent ? urgent_->post(std::move(task)) : scheduler_->post(std::move(task));
  }

  const std::shared_ptr<rpc::Scheduler> scheduler_;
  const std::shared_ptr<GilTaskQueue> urgent_;
  std::mutex mutex_;
  std::vector<std::pair<std::unique_ptr<detail::Task>, bool>> waiting_;
  bool is_due_ = false;
};

void TakenReply::take(detail::Ref<detail::Pending> call) {
  call_ = std::move(call);
  try {
    if (call_->ready()) result_ = static_cast<rpc::Call&>(*call_).take_as_received();
  } catch (const RemoteError& error) {
    error_ = error;
  }
}

void raise_rebuilt(const RemoteError& error, const Receiver& receiver) {
  if (must_end_quietly()) throw RemoteError(error);
  const nb::object exception =
      receiver.classes.attr("exception")(to_message(error.what()), to_message(error.type_name()),
                                         to_message(error.text()), to_message(error.traceback()));
  PyErr_SetObject(exception.type().ptr(), exception.ptr());
  throw nb::python_error();
}

nb::object TakenReply::deliver(const Receiver& receiver, nb::handle into) const {
  if (error_) raise_rebuilt(*error_, receiver);
  try {
    const auto& call = static_cast<const rpc::Call&>(*call_);
    const core::TraceScope decoding(call.link->tracer(), core::Category::decode, call.function);
    return to_python(result_, receiver, into);
  } catch (...) {
    rethrow_in("cannot read the result of the " + static_cast<const rpc::Call&>(*call_).describe(), true);
  }
}

Pending::Pending(detail::Ref<detail::Pending> state, const Receiver& receiver,
                 std::shared_ptr<GilTaskQueue> urgent, nb::object into)
    : state_(std::move(state)),
      urgent_(std::move(urgent)),
      receiver_(receiver),
      classes_(nb::borrow(receiver.classes)),
      into_(std::move(into)) {}

Pending::~Pending() {
  if (state_ && state_->lineage().forked()) std::ignore = state_.leak();
}

// The call goes on in the parent.
void Pending::require_own_process() const {
  try {
    state_->lineage().require_own_process();
  } catch (const UsageError& error) {
    throw UsageError(error.what(), true);
  }
}

bool Pending::wait(Duration timeout) {
  require_own_process();
  if (!state_->ready() && timeout > Duration::zero()) interruptibly([&] { state_->wait(timeout); });
  return state_->ready();
}

nb::object Pending::take() {
  if (!reply_) {
    const Unlocked unlocked;
    reply_.emplace().take(state_);
  }
  try {
    nb::object result = reply_->deliver(receiver_, into_);
    reply_.reset();
    return result;
  } catch (const DeviceError&) {
    // The GPU is probably full, and the reply may be much of what fills it.
    reply_.reset();
    throw;
  }
}

void Pending::on_ready(nb::object function, bool urgent) {
  require_own_process();
  auto task = detail::make_task([function = Held(std::move(function))]() mutable {
    call_back(std::move(function), [] { return nb::tuple(); });
  });
  const bool is_first = !callbacks_;
  if (is_first)
    callbacks_ = std::make_shared<Callbacks>(
        static_cast<rpc::Call&>(state_->origin()).link->engine().scheduler(), urgent_);
  const Unlocked unlocked;
  callbacks_->add(std::move(task), urgent);
  if (is_first) state_->on_ready(std::make_unique<Callbacks::Trigger>(callbacks_));
}

void Pending::mark_blocked(bool is_blocked) {
  static_cast<rpc::Call&>(state_->origin()).marks.thread.set(is_blocked ? rpc::this_thread_id() : 0);
}

void Pending::mark_awaited(bool is_awaited) {
  rpc::CallerMarks& marks = static_cast<rpc::Call&>(state_->origin()).marks;
  const std::uint64_t handler = is_awaited ? ServedCall::key_in_context() : 0;
  if (handler != 0) marks.handler.set(handler);
  marks.is_awaited.set(handler != 0);
}

bool Pending::cancel() {
  require_own_process();
  const Unlocked unlocked;
  return !state_->ready() && state_->cancel();
}

Pending Pending::next_step() const {
  return {detail::make_ref<detail::PendingResult<void>>(detail::Ref<detail::Pending>::to(state_->origin())),
          receiver_, urgent_};
}

void Pending::finish() {
  const Unlocked unlocked;
  state_->finish();
}

void bind_pending(nb::module_& module) {
  nb::class_<Pending>(module, "Pending")
      .def(
          "wait",
          [](Pending& self, std::optional<double> seconds) { return self.wait(to_duration(seconds)); },
          "seconds"_a.none())
      .def("take", &Pending::take)
      .def("on_ready", &Pending::on_ready, "function"_a, "urgent"_a = false)
      .def("mark_blocked", &Pending::mark_blocked)
      .def("mark_awaited", &Pending::mark_awaited)
      .def("cancel", &Pending::cancel)
      .def("next_step", &Pending::next_step)
      .def("finish", &Pending::finish);
}

}  // namespace tensorcall::python
