#include "rpc/server/request.h"

#include <fmt/core.h>

#include "core/trace/text.h"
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

[[gnu::hot]] Request::Request(std::shared_ptr<Link> link, Function* function, const serde::Preamble& preamble,
                              Frame&& frame, detail::Ref<MessageReferences> refs)
    : answer_(detail::make_ref<Answer>(std::move(link), function, preamble, charge_for(frame))),
      function_(function),
      preamble_(preamble),
      frame_(std::move(frame)),
      refs_(std::move(refs)) {
  const std::uint64_t object = has_subject() ? subject().hash() : 0;
  if (refs_) {
    answer_->maker = std::move(refs_->maker);
    answer_->subject = object;
    answer_->turns.chain = refs_->chain;
    answer_->queue = queue_of(preamble.function, object, refs_->is_for_method);
  }
  if (function == nullptr) return;
  const CallOrder order = function->order();
  lines_ = {order.turn, order.is_by_object ? object : 0};
  // The function's first handler stands in for that of an object that is not known yet.
  Overload* likely = object != 0 ? function->overloads.load() : answer_->overload = function->direct;
  if (likely != nullptr) run_time = &likely->run_time;
}

bool Request::look_up_subject() {
  subject_ = answer_->link().engine().references().outcome(subject());
  if (!subject_) return answer_->cancelled();
  if (function_ != nullptr) answer_->overload = function_->find(subject_->value, refs_->is_for_method);
  if (answer_->overload != nullptr) run_time = &answer_->overload->run_time;
  return true;
}

// A retry may come after uses of its result, and a call may come from within a call on its own object.
bool Request::skips_lines() const {
  if ((preamble_.flags & serde::Preamble::kRetriedMaker) != 0) return true;
  if (!has_subject() || refs_->chain == 0) return false;
  Engine& engine = answer_->link().engine();
  const std::optional<Outcome> outcome = engine.references().outcome(subject());
  return outcome && outcome->turn && engine.turns().is_held_by(*outcome->turn, refs_->chain);
}

// Calls `make_task` and returns true if it must wait. One that is cancelled needs no turn to be refused.
template <class MakeTask>
bool Request::awaits_turns(MakeTask make_task) {
  if (std::exchange(has_turns_, true) || answer_->overload == nullptr) return false;
  claim_turns();
  const auto unless_cancelled = [&] { return answer_->cancelled() ? nullptr : make_task(); };
  return !answer_->turns.empty() &&
         !answer_->link().engine().turns().acquire(answer_->turns, unless_cancelled);
}

void Request::claim_turns() {
  if (is_internal() || (subject_ && subject_->failure)) return;
  const Overload& overload = *answer_->overload;
  TurnClaim& claim = answer_->turns;
  if (overload.is_serial) claim.of_function = function_->turn;
  if (subject_ && (overload.takes_objects_turn || answer_->is_fetch())) claim.of_object = subject_->turn;
  if (overload.batcher || answer_->is_fetch()) claim.shared_as = function_->id;
}

void Request::give_up_turns() noexcept {
  has_turns_ = false;
  answer_->release_turns();
}

[[gnu::hot]] void Request::schedule(std::unique_ptr<Request> request) {
  Scheduler& scheduler = request->answer_->link().engine().scheduler();
  if (request->is_internal()) return scheduler.post_urgent(std::move(request));
  if (request->answer_->position == nullptr || !request->awaits_turns([&] { return std::move(request); }))
    scheduler.post(std::move(request));
}

// Moves from the request and returns true if it must wait for its subject's value, for a turn, or until its
// caller has read earlier replies. None of that takes a thread.
bool Request::is_put_off() {
  const auto moved = [this] { return std::make_unique<Request>(std::move(*this)); };
  Link& link = answer_->link();
  if (!find_subject()) {
    link.incoming().await_subject(moved());
    return true;
  }
  return ((refs_ || is_ordered()) && awaits_turns(moved)) ||
         (!is_internal() && !link.incoming().starts(*this));
}

[[gnu::hot]] void Request::run() noexcept {
  assert(!Scheduler::is_polling());
  if (is_put_off()) return;
  std::optional<Scheduler::Ignored> by_shutdown;
  if (answer_->link().is_for_client() && !is_internal())
    by_shutdown.emplace(answer_->link().engine().scheduler());
  answer_->run_handler([&] { serve(); });
  if (answer_->lineage().forked()) return;
  answer_->link().incoming().leave_lines(*this);
  answer_->on_handler_end();
}

bool Request::shed() noexcept {
  if (!answer_->link().incoming().starts(*this)) return true;
  answer_->link().incoming().leave_lines(*this);
  answer_->refuse({Failure::Kind::overloaded, "the peer cannot start a thread for it (see ulimit -u)"});
  answer_->on_handler_end();
  return true;
}

Failure Request::describe_no_handler() const {
  using enum Failure::Kind;
  const bool is_for_method = refs_ && refs_->is_for_method;
  if (!subject_ && function_ != nullptr)
    return {unknown_function, "It is a method: call it through an actor, or through a reference."};
  if (function_ == nullptr && !is_for_method)
    return {unknown_function, answer_->link().engine().registry().describe()};
  const Value value = subject_ ? subject_->value : Value();
  const std::string kind = core::escaped_name(
      value.kind() == Value::Kind::object ? detail::ValueAccess::body<detail::ObjectBody>(value).class_name()
                                          : std::string(to_string(value.kind())));
  if (!is_for_method && function_->direct != nullptr)
    return {wrong_arguments, fmt::format("it is a method of another class than its object's, {}", kind)};
  return {unknown_function, fmt::format("The class {} has no served method of that name.", kind)};
}

[[gnu::hot]] void Request::serve() {
  const Scheduler::Observing observing(answer_.get());
  Engine& engine = answer_->link().engine();
  if (engine.closing()) return;
  if (answer_->cancelled()) return answer_->refuse({Failure::Kind::expired});
  if (refs_ && refs_->is_misdirected)
    return answer_->refuse({Failure::Kind::lost, "the owner has been restarted, and its values are gone"});
  if (subject_ && subject_->failure) return answer_->refuse(*subject_->failure);
  Overload* const overload = answer_->overload;
  if (overload == nullptr) return answer_->refuse(describe_no_handler());
  detail::Values arguments;
  const detail::Ref<MessageReferences> refs = std::move(refs_);
  if (subject_) arguments.push_back(std::move(subject_->value));
  core::Tracer* const tracer = answer_->link().tracer();
  if (tracer != nullptr) trace_queue(*tracer);
  {
    const core::TraceScope decoding(tracer, core::Category::decode, function_->name);
    serde::decode(preamble_, frame_, engine.intake().limits, arguments,
                  refs ? refs->listed : std::span<const Value>());
  }
  if (refs) refs->listed.clear();
  frame_.parts.clear();
  require_positional(arguments, *overload->handler);
  if (overload->batcher) return overload->batcher->add(*answer_, std::move(arguments), subject_.has_value());
  const Answer::Serving serving(*answer_);
  const HandlerMarks::Running running(answer_->marks, observing.start_of_task());
  const core::TraceScope handling(tracer, core::Category::handler, function_->name, answer_->caller());
  if (tracer != nullptr) answer_->link().stats().trace_handler_start(*answer_);
  overload->handler->invoke(arguments, *answer_);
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

}  // namespace tensorcall::rpc
