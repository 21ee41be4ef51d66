#include "python/native/serve/handler.h"

#include <optional>

#include "python/native/convert/torch.h"
#include "python/native/errors.h"
#include "python/native/serve/reply.h"
#include "python/native/serve/served_call.h"
#include "python/native/serve/thread_modes.h"
#include "rpc/link/link.h"
#include "rpc/message/failure.h"

namespace tensorcall::python {
namespace {

using namespace nb::literals;
using detail::Invocation;
using rpc::Failure;

void fail(Invocation& invocation, Failure failure) {
  const Unlocked unlocked;
  invocation.fail(std::make_exception_ptr(std::move(failure)));
}

core::Tracer* tracer_of(Invocation& invocation) noexcept {
  return static_cast<rpc::Answer&>(invocation).link().tracer();
}

template <class Choose>
void drop(nb::handle tuple, Choose choose) noexcept {
  if (Py_REFCNT(tuple.ptr()) != 1) return;
  for (Py_ssize_t i = 0; i != PyTuple_GET_SIZE(tuple.ptr()); ++i) {
    PyObject* item = PyTuple_GET_ITEM(tuple.ptr(), i);
    if (!choose(item)) continue;
    PyTuple_SET_ITEM(tuple.ptr(), i, nb::none().release().ptr());
    Py_DECREF(item);
  }
}

// Freeing a tensor lets go of the GIL, so only those variables go that something else keeps alive. If that is
// the result, it may then be found to be their only holder.
void drop_surviving(nb::handle tuple) noexcept {
  drop(tuple, [](PyObject* item) { return Py_REFCNT(item) != 1; });
}

// A call that Python answers, at once or after its handler has returned.
class Answer {
 public:
  Answer(Invocation& invocation, rpc::Scheduler& scheduler, nb::handle classes)
      : state_{detail::Ref<Invocation>::to(invocation)}, classes_(nb::borrow(classes)) {
    const Unlocked unlocked;
    state_.unfinished = std::make_unique<rpc::Scheduler::Unfinished>(scheduler.shared_from_this());
  }
  Answer(Answer&&) noexcept = default;
  Answer& operator=(Answer&&) = delete;
  // A ServedCall may keep the invocation, so the core would not notice that nothing can answer it any more.
  ~Answer() {
    send({.text = "the handler was dropped before it answered", .type_name = "tensorcall.UsageError"});
  }

  // Becomes ready when the call is answered or dropped.
  const detail::Ref<detail::Pending>& ended() const noexcept { return state_.ended; }

  // Takes what the result holds now. A later `reply` sends that, whatever it is given.
  void capture(nb::handle result) {
    if (take(result)) captured_->park();
  }

  // `variables` is a tuple of those that the handler had at its end.
  void reply(nb::handle result, nb::handle variables) {
    drop_surviving(variables);
    take(result);
    drop(variables, [](PyObject*) { return true; });
    const auto reply = std::move(captured_);
    if (!reply || !is_open()) return end();
    if (!is_on_loop_) {
      reply->send();
      return end();
    }
    reply->send_without_waiting(detail::make_task([state = std::move(state_)]() mutable { state.end(); }));
  }

  // It is answered on an event loop, which must not wait for the peer. Its request keeps its credit until
  // then.
  void run_on_loop() {
    is_on_loop_ = true;
    state_.answer().keep_credit();
  }

  void fail(nb::handle type_name, nb::handle text, nb::handle traceback) {
    send({Failure::Kind::exception, from_message(text), from_message(type_name), from_message(traceback)});
  }

  void refuse_arguments(nb::handle text) { send({Failure::Kind::wrong_arguments, from_message(text)}); }

  // A coroutine's steps are spans in the trace.
  bool is_traced() const noexcept { return is_open() && tracer_of(*state_.invocation) != nullptr; }
  void begin_step() const {
    if (!is_traced()) return;
    tracer_of(*state_.invocation)
        ->open(this, {.category = core::Category::computing, .name = state_.answer().function_name()});
  }
  void end_step(const nb::args& /*exception*/) const noexcept {
    if (is_traced()) tracer_of(*state_.invocation)->close(this);
  }

 private:
  bool is_open() const noexcept { return state_.invocation && !state_.invocation->lineage().forked(); }

  bool take(nb::handle result) {
    if (!is_open() || captured_) return false;
    captured_ = std::make_unique<Reply>(state_.answer(), result, classes_, false);
    return true;
  }

  void send(Failure failure) {
    if (is_open()) python::fail(*state_.invocation, std::move(failure));
    end();
  }

  void end() noexcept {
    if (!is_open()) {
      std::ignore = std::pair(state_.invocation.leak(), state_.unfinished.release());
      return;
    }
    const Unlocked unlocked;
    state_.end();
  }

  // What lasts until the answer is written. It needs no GIL.
  struct State {
    rpc::Answer& answer() const noexcept { return static_cast<rpc::Answer&>(*invocation); }
    void end() noexcept {
      answer().free_credit();
      invocation = {};
      unfinished.reset();
      ended->finish();
    }

    detail::Ref<Invocation> invocation;
    std::unique_ptr<rpc::Scheduler::Unfinished> unfinished;
    detail::Ref<detail::Pending> ended = detail::make_ref<detail::Pending>();
  };

  State state_;
  nb::object classes_;
  bool is_on_loop_ = false;
  std::unique_ptr<Reply> captured_;
};

bool is_awaitable(nb::handle object) noexcept {
  const PyAsyncMethods* methods = Py_TYPE(object.ptr())->tp_as_async;
  return methods != nullptr && methods->am_await != nullptr;
}

class PythonHandler final : public detail::Handler {
 public:
  PythonHandler(nb::object served, bool serial, const Receiver& receiver, rpc::Scheduler& scheduler)
      : function_(served.attr("function")),
        watch_(served.attr("watch")),
        take_variables_(served.attr("take_variables")),
        passes_deadline_on_(nb::cast<bool>(served.attr("passes_deadline_on"))),
        turn_guards_result_(serial && !nb::cast<bool>(served.attr("may_lock"))),
        served_(std::move(served)),
        classes_(nb::borrow(receiver.classes)),
        receiver_(receiver),
        scheduler_(scheduler),
        serial_(serial) {}

  bool is_python() const noexcept override { return true; }

  void invoke(detail::Values& values, Invocation& invocation) override {
    const Locked locked;
    if (!locked) return;
    rpc::Scheduler::restart_timing();
    // The wait for the GIL may have been long.
    if (invocation.cancelled()) return fail(invocation, {Failure::Kind::expired});
    const DefaultModes modes;
    const ServedCall::OnThread served(invocation);
    if (!passes_deadline_on_) rpc::Answer::Serving::end_early();
    try {
      run(values, invocation);
    } catch (const nb::python_error& error) {
      // It must not outlive the GIL.
      throw Error(from_message(nb::repr(error.value())));
    }
  }

 private:
  void run(detail::Values& values, Invocation& invocation) const {
    Arguments arguments;
    try {
      const core::TraceScope decoding(tracer_of(invocation), core::Category::decode);
      arguments = to_arguments(values, receiver_);
    } catch (...) {
      return fail(invocation, failure_to_convert("the peer cannot read its arguments", false));
    }
    values.clear();

    nb::object result;
    try {
      if (!watch_.get().is_none()) watch_.get()();
      result = call_user(function_.get(), arguments.args, arguments.kwargs);
    } catch (const nb::python_error& error) {
      take_variables();
      served_.get().attr("on_error")(Answer(invocation, scheduler_, classes_.get()), error.value(),
                                     arguments.args, arguments.kwargs ? arguments.kwargs : nb::dict());
      return;
    }
    nb::object variables = take_variables();
    if (!is_awaitable(result)) {
      drop_surviving(variables);
      drop_surviving(arguments.args);
      Reply reply(static_cast<rpc::Answer&>(invocation), result, classes_.get(), turn_guards_result_);
      variables = {};
      return reply.send();
    }
    Answer answer(invocation, scheduler_, classes_.get());
    const auto ended = answer.ended();
    call_user(served_.get().attr("on_awaitable"), nb::make_tuple(std::move(answer), result));
    arguments = {};
    variables = {};
    if (!serial_) return;
    const Unlocked unlocked;
    ended->sleep(kNoTimeout);
  }

  nb::object take_variables() const {
    return take_variables_.get().is_none() ? nb::tuple() : take_variables_.get()();
  }

  const Held function_;
  // Either may be None.
  const Held watch_;
  const Held take_variables_;
  const bool passes_deadline_on_;
  // A function that takes a lock shares its result with others than itself.
  const bool turn_guards_result_;
  const Held served_;
  const Held classes_;
  const Receiver receiver_;
  rpc::Scheduler& scheduler_;
  const bool serial_;
};

}  // namespace

std::unique_ptr<detail::Handler> make_handler(nb::object served, bool serial, const Receiver& receiver,
                                              rpc::Scheduler& scheduler) {
  // Setting up lets go of the GIL, which must not happen between a handler's return and the copy of its
  // result.
  Torch::if_imported();
  return std::make_unique<PythonHandler>(std::move(served), serial, receiver, scheduler);
}

void bind_handler(nb::module_& module) {
  nb::class_<Answer>(module, "Answer")
      .def("capture", &Answer::capture, "result"_a.none())
      .def("reply", &Answer::reply, "result"_a.none(), "variables"_a = nb::tuple())
      .def("run_on_loop", &Answer::run_on_loop)
      .def_prop_ro("is_traced", &Answer::is_traced)
      .def("__enter__", &Answer::begin_step)
      .def("__exit__", &Answer::end_step)
      .def("fail", &Answer::fail)
      .def("refuse_arguments", &Answer::refuse_arguments);
}

}  // namespace tensorcall::python
