#include "python/native/serve/responder.h"

#include "python/native/errors.h"
#include "python/native/serve/thread_modes.h"

namespace tensorcall::python {
namespace {

using namespace nb::literals;
using rpc::Failure;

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

}  // namespace

void fail(detail::Invocation& invocation, Failure failure) {
  const Unlocked unlocked;
  invocation.fail(std::make_exception_ptr(std::move(failure)));
}

void drop_surviving(nb::handle tuple) noexcept {
  drop(tuple, [](PyObject* item) { return Py_REFCNT(item) != 1; });
}

// A shutdown waits for no client's call.
Responder::Responder(detail::Invocation& invocation, const Host& host)
    : state_{detail::Ref<detail::Invocation>::to(invocation)},
      classes_(nb::borrow(host.receiver.classes)),
      wakeups_(host.wakeups) {
  if (state_.answer().link().is_for_client() && !state_.answer().is_batch()) return;
  const Unlocked unlocked;
  state_.unfinished = std::make_unique<rpc::Scheduler::Unfinished>(host.scheduler.shared_from_this());
}

// A ServedCall may keep the invocation, so the core would not notice that nothing can answer it any more.
Responder::~Responder() {
  send({.text = "the handler was dropped before it answered", .type_name = "tensorcall.UsageError"});
}

void Responder::capture(nb::handle result) {
  if (take(result)) captured_->park();
}

void Responder::reply(nb::handle result, nb::handle variables) {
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

void Responder::run_on_loop(rpc::ThreadId thread) {
  state_.answer().listed().marks.loop.set(thread);
  is_on_loop_ = true;
  state_.answer().keep_credit();
}

void Responder::fail(nb::handle type_name, nb::handle text, nb::handle traceback) {
  send({Failure::Kind::exception, from_message(text), from_message(type_name), from_message(traceback)});
}

void Responder::refuse_arguments(nb::handle text) {
  send({Failure::Kind::wrong_arguments, from_message(text)});
}

bool Responder::begin_stream() {
  const Unlocked unlocked;
  return state_.answer().begin_stream();
}

detail::AfterItem Responder::send_item(nb::handle item) {
  return is_open() ? Reply(state_.answer(), item, classes_, false).send_as_item() : detail::AfterItem::stop;
}

void Responder::pause(nb::object on_resume) {
  auto task = waking(std::move(on_resume));
  const Unlocked unlocked;
  state_.answer().pause(std::move(task));
}

void Responder::when_closed(nb::object callback) {
  auto task = waking(std::move(callback));
  const Unlocked unlocked;
  state_.answer().items->when_closed(std::move(task));
}

void Responder::begin_step() const {
  if (!is_traced()) return;
  state_.answer().link().tracer()->open(
      this, {.category = core::Category::computing, .name = state_.answer().function_name()});
}

void Responder::end_step(const nb::args& /*exception*/) const noexcept {
  if (is_traced()) state_.answer().link().tracer()->close(this);
}

bool Responder::take(nb::handle result) {
  if (!is_open() || captured_) return false;
  captured_ = std::make_unique<Reply>(state_.answer(), result, classes_, false);
  return true;
}

std::unique_ptr<detail::Task> Responder::waking(nb::object callback) const {
  auto call = detail::make_task([function = Held(std::move(callback))]() mutable {
    call_back(std::move(function), [] { return nb::tuple(); });
  });
  return rpc::make_trigger(
      [wakeups = wakeups_, call = std::move(call)]() mutable { wakeups->post(std::move(call)); });
}

void Responder::send(Failure failure) {
  if (is_open()) python::fail(*state_.invocation, std::move(failure));
  end();
}

void Responder::end() noexcept {
  if (!is_open()) {
    std::ignore = std::pair(state_.invocation.leak(), state_.unfinished.release());
    return;
  }
  const Unlocked unlocked;
  state_.end();
}

void Responder::State::end() noexcept {
  answer().free_credit();
  invocation = {};
  unfinished.reset();
}

void bind_responder(nb::module_& module) {
  module.attr("GO_ON") = static_cast<int>(detail::AfterItem::go_on);
  module.attr("PAUSE") = static_cast<int>(detail::AfterItem::pause);
  nb::class_<Responder>(module, "Responder")
      .def("capture", &Responder::capture, "result"_a.none())
      .def("reply", &Responder::reply, "result"_a.none(), "variables"_a = nb::tuple())
      .def("run_on_loop", &Responder::run_on_loop, "thread"_a = 0)
      .def_prop_ro("key", &Responder::key)
      .def(
          "send_item",
          [](Responder& self, nb::handle item) { return static_cast<int>(self.send_item(item)); },
          "item"_a.none())
      .def("begin_stream", &Responder::begin_stream)
      .def_prop_ro("is_for_stream", &Responder::is_for_stream)
      .def("pause", &Responder::pause)
      .def("when_closed", &Responder::when_closed)
      .def_prop_ro("is_traced", &Responder::is_traced)
      .def("__enter__", &Responder::begin_step)
      .def("__exit__", &Responder::end_step)
      .def("fail", &Responder::fail)
      .def("refuse_arguments", &Responder::refuse_arguments);
}

}  // namespace tensorcall::python
