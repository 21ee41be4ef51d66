#include "python/native/serve/served_call.h"

#include <nanobind/stl/optional.h>

#include <tensorcall/error.h>

#include "python/native/errors.h"

namespace tensorcall::python {
namespace {

thread_local constinit detail::Invocation* thread_call = nullptr;
// A contextvars.ContextVar, which the first coroutine makes. It is never destroyed.
nb::handle variable;

// Null if there is none.
nb::object in_context() {
  PyObject* call = nullptr;
  if (variable && PyContextVar_Get(variable.ptr(), nullptr, &call) != 0) throw nb::python_error();
  return nb::steal(call);
}

thread_local std::uint64_t calls_on_this_thread = 0;

}  // namespace

ServedCall::OnThread::OnThread(detail::Invocation& invocation) noexcept {
  thread_call = &invocation;
  ++calls_on_this_thread;
}
ServedCall::OnThread::~OnThread() { thread_call = nullptr; }

ServedCall::Nesting::Nesting() : call_(in_context()) {
  if (!call_ || thread_call != nullptr) return;
  answer_ = &static_cast<rpc::Answer&>(*nb::cast<const ServedCall&>(call_).invocation_);
  serving_.emplace(*answer_);
}

rpc::Answer* ServedCall::on_this_thread() noexcept { return static_cast<rpc::Answer*>(thread_call); }

std::uint64_t ServedCall::key_in_context() {
  const nb::object call = in_context();
  return call ? static_cast<rpc::Answer&>(*nb::cast<const ServedCall&>(call).invocation_).listed().key() : 0;
}

nb::object ServedCall::current() {
  if (thread_call != nullptr) return nb::cast(ServedCall(*thread_call));
  if (nb::object call = in_context()) return call;
  throw UsageError("no call is being served here: ask in the handler, and pass the result on");
}

void ServedCall::enter_context(nb::handle call) {
  static_cast<rpc::Answer&>(*nb::cast<const ServedCall&>(call).invocation_)
      .listed()
      .marks.loop.set(rpc::this_thread_id());
  if (!variable) variable = checked(PyContextVar_New("tensorcall.served_call", nullptr)).release();
  checked(PyContextVar_Set(variable.ptr(), call.ptr()));
}

ServedCall::~ServedCall() {
  if (!invocation_ || invocation_->lineage().forked()) {
    std::ignore = invocation_.leak();
    return;
  }
  const Unlocked unlocked;
  invocation_ = {};
}

std::optional<double> ServedCall::remaining() const noexcept {
  const Duration left = invocation_->remaining();
  return left == kNoTimeout ? std::nullopt : std::optional(core::seconds(left));
}

void bind_served_call(nb::module_& module) {
  module.def("enter_context", &ServedCall::enter_context);
  module.def("calls_on_this_thread", [] { return calls_on_this_thread; });
  module.def("current_call", &ServedCall::current);
  nb::class_<ServedCall>(module, "ServedCall", "The call that a handler serves. Any thread may use it.")
      .def_prop_ro("cancelled", &ServedCall::cancelled, "True once nobody will take the result.")
      .def_prop_ro("remaining", &ServedCall::remaining, "Seconds until the deadline, or None without one.")
      .def_prop_ro("caller", &ServedCall::caller, "The rank that made the call, or -1 for a client.");
}

}  // namespace tensorcall::python
