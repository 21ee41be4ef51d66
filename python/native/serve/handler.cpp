#include "python/native/serve/handler.h"

#include <optional>

#include "python/native/convert/torch.h"
#include "python/native/errors.h"
#include "python/native/serve/served_call.h"
#include "python/native/serve/thread_modes.h"

namespace tensorcall::python {
namespace {

using rpc::Failure;

// What a Served says of the function that it runs.
struct Target {
  explicit Target(nb::handle served)
      : served(nb::borrow(served)),
        function(served.attr("function")),
        watch(served.attr("watch")),
        take_variables(served.attr("take_variables")),
        may_lock(nb::cast<bool>(served.attr("may_lock"))) {}

  nb::object variables() const {
    return take_variables.get().is_none() ? nb::tuple() : take_variables.get()();
  }

  const Held served;
  const Held function;
  // Either may be None.
  const Held watch;
  const Held take_variables;
  const bool may_lock;
};

class PythonHandler final : public detail::Handler {
 public:
  PythonHandler(nb::handle served, bool has_turn, Host host)
      : target_(served),
        method_(served.attr("method")),
        future_class_(nb::module_::import_("concurrent.futures").attr("Future")),
        passes_deadline_on_(nb::cast<bool>(served.attr("passes_deadline_on"))),
        has_turn_(has_turn),
        classes_(nb::borrow(host.receiver.classes)),
        host_(std::move(host)) {
    role = static_cast<Role>(nb::cast<int>(served.attr("role")));
    class_id = nb::cast<std::uint64_t>(served.attr("class_id"));
  }

  bool is_python() const noexcept override { return true; }

  void invoke(detail::Values& values, detail::Invocation& invocation) override {
    const Locked locked;
    if (!locked) return;
    rpc::Scheduler::restart_timing();
    // The wait for the GIL may have been long.
    if (invocation.cancelled()) return fail(invocation, {Failure::Kind::expired});
    const DefaultModes modes;
    const ServedCall::OnThread served(invocation);
    if (!passes_deadline_on_) rpc::Answer::Serving::end_early();
    try {
      convert_and_run(values, static_cast<rpc::Answer&>(invocation));
    } catch (const nb::python_error& error) {
      // It must not outlive the GIL.
      throw Error(from_message(nb::repr(error.value())));
    }
  }

 private:
  void convert_and_run(detail::Values& values, rpc::Answer& call) const {
    const bool is_on_object = class_id != 0 && !values.empty() && values[0].kind() == Value::Kind::object;
    Arguments arguments;
    try {
      const core::TraceScope decoding(call.link().tracer(), core::Category::decode);
      arguments = to_arguments(values, host_.receiver);
    } catch (...) {
      return fail(call, failure_to_convert("the peer cannot read its arguments", false));
    }
    values.clear();
    const nb::object other =
        is_on_object ? override_for(PyTuple_GET_ITEM(arguments.args.ptr(), 0)) : nb::object();
    if (!other || other.is_none()) return run(target_, arguments, call);
    // That function is bound to its object.
    arguments.args = checked(PyTuple_GetSlice(arguments.args.ptr(), 1, PY_SSIZE_T_MAX));
    run(Target(other), arguments, call);
  }

  // Null or None unless the object has another method of that name than the one that was served.
  nb::object override_for(nb::handle object) const {
    const nb::object bound = nb::getattr(object, method_.get());
    const bool is_same = PyMethod_Check(bound.ptr()) && PyMethod_GET_SELF(bound.ptr()) == object.ptr() &&
                         PyMethod_GET_FUNCTION(bound.ptr()) == target_.function.get().ptr();
    return is_same ? nb::object() : target_.served.get().attr("override")(object, bound);
  }

  void run(const Target& target, Arguments& arguments, rpc::Answer& call) const {
    nb::object result;
    try {
      if (!target.watch.get().is_none()) target.watch.get()();
      result = call_user(target.function.get(), arguments.args, arguments.kwargs);
    } catch (const nb::python_error& error) {
      target.variables();
      target.served.get().attr("on_error")(Responder(call, host_), error.value(), arguments.args,
                                           arguments.kwargs ? arguments.kwargs : nb::dict());
      return;
    }
    nb::object variables = target.variables();
    if (is_stream(result, call)) {
      arguments = {};
      return stream(target, result, call);
    }
    if (is_future(result)) {
      call.keep_turns();
      call_user(target.served.get().attr("on_future"), nb::make_tuple(Responder(call, host_), result));
      return;
    }
    drop_surviving(variables);
    drop_surviving(arguments.args);
    // A function that takes a lock shares its result with others than itself.
    Reply reply(call, result, classes_.get(), has_turn_ && !target.may_lock);
    variables = {};
    reply.send();
  }

  bool is_future(nb::handle result) const noexcept {
    const PyAsyncMethods* methods = Py_TYPE(result.ptr())->tp_as_async;
    return (methods != nullptr && methods->am_await != nullptr) ||
           PyObject_TypeCheck(result.ptr(), reinterpret_cast<PyTypeObject*>(future_class_.get().ptr())) != 0;
  }

  // With `remote`, a generator is the value to keep.
  static bool is_stream(nb::handle result, const rpc::Answer& call) noexcept {
    if (call.items) return PyIter_Check(result.ptr()) != 0 || PyAIter_Check(result.ptr()) != 0;
    return (PyGen_CheckExact(result.ptr()) || PyAsyncGen_CheckExact(result.ptr())) && !call.maker;
  }

  // A plain generator keeps its thread, so that what belongs to one, such as PyTorch's modes or an RLock, can
  // span a `yield`.
  void stream(const Target& target, nb::handle items, rpc::Answer& call) const {
    if (const Unlocked unlocked; !call.begin_stream()) return;
    if (PyAIter_Check(items.ptr()) != 0 && PyIter_Check(items.ptr()) == 0) {
      call.keep_turns();
      call_user(target.served.get().attr("on_async_items"), nb::make_tuple(Responder(call, host_), items));
      return;
    }
    try {
      while (send_next(items, call)) {
      }
      if (nb::hasattr(items, "close")) call_user(items.attr("close"), nb::tuple());
    } catch (const nb::python_error& error) {
      target.served.get().attr("fail")(Responder(call, host_), error.value());
      return;
    }
    Reply(call, nb::none(), classes_.get(), false).send();
  }

  // Returns whether to go on.
  bool send_next(nb::handle items, rpc::Answer& call) const {
    nb::object item = next_of_user(items);
    if (!item) return false;
    const detail::AfterItem next = Reply(call, item, classes_.get(), false).send_as_item();
    item = {};
    if (next != detail::AfterItem::pause) return next == detail::AfterItem::go_on;
    const Unlocked unlocked;
    const auto resumed = detail::make_ref<detail::Pending>();
    call.pause(rpc::make_trigger([resumed] { resumed->finish(); }));
    resumed->sleep(kNoTimeout);
    return !call.cancelled();
  }

  const Target target_;
  // The name by which its object has it, if it is a method.
  const Held method_;
  const Held future_class_;
  const bool passes_deadline_on_;
  // Its function's turn lasts until its result is written.
  const bool has_turn_;
  const Held classes_;
  const Host host_;
};

}  // namespace

std::unique_ptr<detail::Handler> make_handler(nb::handle served, const ServeOptions& options,
                                              const Host& host) {
  // Setting up lets go of the GIL, which must not happen between a handler's return and the copy of its
  // result.
  Torch::if_imported();
  return std::make_unique<PythonHandler>(served, (options.serial || !options.turn.empty()) && !options.batch,
                                         host);
}

}  // namespace tensorcall::python
