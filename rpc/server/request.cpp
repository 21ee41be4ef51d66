#include "rpc/server/request.h"

#include <fmt/core.h>

#include "rpc/engine.h"
#include "serde/codec.h"

namespace tensorcall::rpc {
namespace {

void require_positional(const detail::Values& arguments, const detail::Handler& handler) {
  const detail::Tag tag = arguments.empty() ? detail::Tag::none : detail::ValueAccess::tag(arguments.back());
  if (tag == detail::Tag::keywords && !handler.is_python())
    throw WrongArgumentsError("it is a C++ function, which takes no keyword arguments");
  if (tag == detail::Tag::pickled_arguments && !handler.is_python())
    throw WrongArgumentsError(
        "it is a C++ function, which takes only plain data and tensors, not Python objects");
}

}  // namespace

Request::Request(std::shared_ptr<Link> link, Function* function, const serde::Preamble& preamble,
                 Frame&& frame, detail::Ref<MessageReferences> refs)
    : answer_(detail::make_ref<Answer>(std::move(link), function, preamble, charge_for(frame))),
      function_(function),
      preamble_(preamble),
      frame_(std::move(frame)),
      refs_(std::move(refs)) {
  if (refs_) answer_->maker = std::move(refs_->maker);
  if (function != nullptr) run_time = &function->run_time;
}

bool Request::lacks_subject() const {
  return refs_ && !refs_->subject.is_none() && !answer_->cancelled() &&
         !answer_->link().engine().references().outcome(subject());
}

void Request::schedule(std::unique_ptr<Request> request) {
  Scheduler& scheduler = request->answer_->link().engine().scheduler();
  if (request->is_internal()) {
    scheduler.post_urgent(std::move(request));
  } else if (request->is_serial()) {
    Function* function = request->function_;
    function->strand.post(std::move(request), scheduler);
  } else {
    scheduler.post(std::move(request));
  }
}

void Request::run() noexcept {
  assert(!Scheduler::is_polling());
  if (awaits_reader() || (refs_ && awaits_subject())) return;
  Scheduler::observe_wait(answer_.get());
  try {
    serve();
  } catch (const WrongArgumentsError& error) {
    answer_->refuse({Failure::Kind::wrong_arguments, error.what()});
  } catch (const SerializationError& error) {
    answer_->refuse(
        {Failure::Kind::serialization, fmt::format("the peer cannot read its arguments: {}", error.what())});
  } catch (const DeviceError& error) {
    answer_->refuse({Failure::Kind::device, fmt::format("it did not run: {}", error.what())});
  } catch (...) {
    answer_->fail(std::current_exception());
  }
  if (answer_->lineage().forked()) return;
  Scheduler::observe_wait(nullptr);
  end();
}

bool Request::shed() noexcept {
  if (awaits_reader()) return true;
  answer_->refuse({Failure::Kind::overloaded, "the peer cannot start a thread for it (see ulimit -u)"});
  end();
  return true;
}

// Moves from the request and returns true if its caller must first read earlier replies.
bool Request::awaits_reader() {
  if (is_internal() || !answer_->link().incoming().pauses(*this)) return false;
  if (is_serial()) function_->strand.next(answer_->link().engine().scheduler());
  return true;
}

// Moves from the request and returns true if its subject has no value yet, or is in other use. Waiting takes
// no thread.
bool Request::awaits_subject() {
  if (refs_->subject.is_none() || answer_->cancelled()) return false;
  References& references = answer_->link().engine().references();
  const ReferenceId id = subject();
  if (const std::optional<Outcome> outcome = references.outcome(id)) return awaits_value_lock(outcome->lock);
  answer_->link().incoming().set_aside(*answer_);
  references.when_settled(id, std::make_unique<Request>(std::move(*this)));
  return true;
}

bool Request::awaits_value_lock(std::shared_ptr<ValueLock> lock) {
  if (!lock || answer_->holds_value() || !(is_serial() || answer_->is_fetch())) return false;
  answer_->hold_value(lock);
  const std::shared_ptr<Engine> engine = answer_->link().engine().shared_from_this();
  if (lock->acquire(is_serial() ? ValueLock::Use::serial : ValueLock::Use::fetch, answer_->function_id(),
                    [this] { return std::make_unique<Request>(std::move(*this)); }))
    return false;
  if (is_serial()) {
    engine->run_at(
        core::after(ValueLock::kLongestWait),
        detail::make_task([lock, &scheduler = engine->scheduler()] { lock->on_wait_too_long(scheduler); }));
  }
  return true;
}

void Request::serve() {
  Engine& engine = answer_->link().engine();
  if (engine.closing()) return;
  if (function_ == nullptr)
    return answer_->refuse({Failure::Kind::unknown_function, engine.registry().describe()});
  if (answer_->cancelled()) return answer_->refuse({Failure::Kind::expired});
  detail::Values arguments;
  const detail::Ref<MessageReferences> refs = std::move(refs_);
  if (refs && refs->is_misdirected)
    return answer_->refuse({Failure::Kind::lost, "the owner has been restarted, and its values are gone"});
  if (refs && !refs->subject.is_none()) {
    Outcome subject = *engine.references().outcome(detail::ReferenceBody::in(refs->subject).id);
    if (subject.failure) return answer_->refuse(*subject.failure);
    arguments.push_back(std::move(subject.value));
  }
  core::Tracer* const tracer = answer_->link().tracer();
  if (tracer != nullptr) trace_queue(*tracer);
  {
    const core::TraceScope decoding(tracer, core::Category::decode, function_->name);
    serde::decode(preamble_, frame_, engine.intake().limits, arguments,
                  refs ? refs->listed : std::span<const Value>());
  }
  if (refs) refs->listed.clear();
  frame_.parts.clear();
  require_positional(arguments, *function_->handler);
  const Answer::Serving serving(*answer_);
  const core::TraceScope handling(tracer, core::Category::handler, function_->name, answer_->caller());
  if (tracer != nullptr) answer_->link().stats().trace_handler_start(*answer_);
  function_->handler->invoke(arguments, *answer_);
}

void Request::trace_queue(core::Tracer& tracer) const noexcept {
  tracer.record({.type = core::TraceEvent::Type::flight,
                 .category = core::Category::queue,
                 .function = function_->name,
                 .start = answer_->timing.start,
                 .end = core::Clock::now(),
                 .id = reinterpret_cast<std::uintptr_t>(answer_.get()),
                 .peer = answer_->caller()});
}

void Request::end() noexcept {
  answer_->on_handler_end();
  if (is_serial()) function_->strand.next(answer_->link().engine().scheduler());
}

}  // namespace tensorcall::rpc
