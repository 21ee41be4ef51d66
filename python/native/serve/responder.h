// A call that Python answers, at once or after its handler has returned. Needs the GIL.
#pragma once

#include <memory>

#include "python/native/convert/values.h"
#include "python/native/gil_task_queue.h"
#include "python/native/serve/reply.h"
#include "rpc/link/link.h"

namespace tensorcall::python {

// What a served function needs of its agent.
struct Host {
  rpc::Scheduler& scheduler;
  Receiver receiver;
  // For the coroutines that wait for the core.
  std::shared_ptr<GilTaskQueue> wakeups;
};

void fail(detail::Invocation& invocation, rpc::Failure failure);

// Freeing a tensor lets go of the GIL, so only those variables go that something else keeps alive. If that is
// the result, it may then be found to be their only holder.
void drop_surviving(nb::handle tuple) noexcept;

class Responder {
 public:
  Responder(detail::Invocation& invocation, const Host& host);
  Responder(Responder&&) noexcept = default;
  Responder& operator=(Responder&&) = delete;
  ~Responder();

  // Takes what the result holds now. A later `reply` sends that, whatever it is given.
  void capture(nb::handle result);
  // `variables` is a tuple of those that the handler had at its end.
  void reply(nb::handle result, nb::handle variables);
  // It is answered on an event loop, which must not wait for the peer. Its request keeps its credit until
  // then.
  // `thread` is the loop's, or 0 if that is not known.
  void run_on_loop(rpc::ThreadId thread);
  // That of its call. Any thread that has the GIL may ask.
  std::uint64_t key() const noexcept { return key_; }
  void fail(nb::handle type_name, nb::handle text, nb::handle traceback);
  void refuse_arguments(nb::handle text);

  // For an asynchronous generator. The callbacks come on one of the agent's threads, and must be quick.
  bool is_for_stream() const noexcept { return is_open() && state_.answer().items; }
  bool begin_stream();
  detail::AfterItem send_item(nb::handle item);
  void pause(nb::object on_resume);
  void when_closed(nb::object callback);

  // A coroutine's steps are spans in the trace.
  bool is_traced() const noexcept { return is_open() && state_.answer().link().tracer() != nullptr; }
  void begin_step() const;
  void end_step(const nb::args& exception) const noexcept;

 private:
  // What lasts until the answer is written. It needs no GIL.
  struct State {
    rpc::Answer& answer() const noexcept { return static_cast<rpc::Answer&>(*invocation); }
    void end() noexcept;

    detail::Ref<detail::Invocation> invocation;
    std::unique_ptr<rpc::Scheduler::Unfinished> unfinished;
  };

  bool is_open() const noexcept { return state_.invocation && !state_.invocation->lineage().forked(); }
  bool take(nb::handle result);
  std::unique_ptr<detail::Task> waking(nb::object callback) const;
  void send(rpc::Failure failure);
  void end() noexcept;

  State state_;
  std::uint64_t key_ = state_.answer().listed().key();
  nb::object classes_;
  std::shared_ptr<GilTaskQueue> wakeups_;
  bool is_on_loop_ = false;
  std::unique_ptr<Reply> captured_;
};

void bind_responder(nb::module_& module);

}  // namespace tensorcall::python
