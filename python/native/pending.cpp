#include "python/native/pending.h"

#include <nanobind/stl/optional.h>

#include "python/native/errors.h"
#include "python/native/options.h"
#include "rpc/call.h"

namespace tensorcall::python {
namespace {

using namespace nb::literals;

detail::Ref<detail::Pending> step_after(detail::Pending& state) {
  return detail::make_ref<detail::PendingResult<void>>(detail::Ref<detail::Pending>::to(state.origin()));
}

void call_back(const Held& function) noexcept {
  const Locked locked;
  if (!locked) return;
  try {
    call_user(function.get(), nb::tuple());
  } catch (nb::python_error& error) {
    if (!must_end_quietly()) error.discard_as_unraisable(function.get());
  }
}

}  // namespace

void Outcome::take(detail::Ref<detail::Pending> call) {
  call_ = std::move(call);
  try {
    if (call_->ready()) result_ = static_cast<rpc::Call&>(*call_).take();
  } catch (const RemoteError& error) {
    error_ = error;
  }
}

nb::object Outcome::deliver(const Receiver& receiver) const {
  if (error_) {
    if (must_end_quietly()) throw *error_;
    const nb::object exception =
        receiver.classes.attr("exception")(to_message(error_->what()), to_message(error_->type_name()),
                                           to_message(error_->text()), to_message(error_->traceback()));
    PyErr_SetObject(exception.type().ptr(), exception.ptr());
    throw nb::python_error();
  }
  try {
    return to_python(result_, receiver);
  } catch (...) {
    rethrow_in("cannot read the result of the " + static_cast<const rpc::Call&>(*call_).describe());
  }
}

Pending::Pending(detail::Ref<detail::Pending> state, const Receiver& receiver)
    : state_(std::move(state)), receiver_(receiver), classes_(nb::borrow(receiver.classes)) {}

Pending::~Pending() {
  if (state_ && state_->lineage().forked()) std::ignore = std::pair(state_.leak(), relay_.leak());
}

bool Pending::wait(Duration timeout) {
  state_->lineage().require_own_process();
  if (!state_->ready() && timeout > Duration::zero()) interruptibly([&] { state_->wait(timeout); });
  return state_->ready();
}

nb::object Pending::take() {
  if (!outcome_) {
    const Unlocked unlocked;
    outcome_.emplace().take(state_);
  }
  nb::object result = outcome_->deliver(receiver_);
  outcome_.reset();
  return result;
}

void Pending::on_ready(nb::object function) {
  state_->lineage().require_own_process();
  const auto next = step_after(*state_);
  const auto last = std::exchange(relay_, next);
  auto task = detail::make_task([next, function = Held(std::move(function))] {
    next->finish();
    call_back(function);
  });
  const Unlocked unlocked;
  (last ? last : state_)->on_ready(std::move(task));
}

Pending Pending::next_step() const { return {step_after(*state_), receiver_}; }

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
      .def("on_ready", &Pending::on_ready)
      .def("next_step", &Pending::next_step)
      .def("finish", &Pending::finish);
}

}  // namespace tensorcall::python
