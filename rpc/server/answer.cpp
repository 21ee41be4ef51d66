#include "rpc/server/answer.h"

#include <cassert>

#include <fmt/core.h>

#include "core/values/own_views.h"
#include "rpc/engine.h"
#include "rpc/message/deadline.h"
#include "rpc/message/give_check.h"
#include "rpc/message/size_limits.h"
#include "rpc/stream/item_window.h"
#include "serde/codec.h"
#include "transport/outgoing.h"

namespace tensorcall {
namespace rpc {
namespace {

// The built-in transports never hold a frame of this size.
constexpr std::uint64_t kTakenAtOnce = std::uint64_t{64} << 10;

// Writing more than this is work that other threads could share.
constexpr std::uint64_t kQuicklyWritten = std::uint64_t{16} << 10;

thread_local constinit Answer* being_served = nullptr;

// The caller keeps the exact deadline. This one may be late, so that the caller is the first to see it pass.
core::Time deadline_of(const serde::Preamble& preamble, core::Time coarse_now) noexcept {
  return core::after(time_left_in(preamble), coarse_now + core::kCoarseLag);
}

bool is_for_stream(const serde::Preamble& preamble) noexcept {
  return preamble.kind == serde::Kind::request && (preamble.flags & serde::Preamble::kStream) != 0;
}

Failure stopped() { return {.kind = Failure::Kind::expired, .ran = true}; }

Failure failure_to_send(const std::exception& error) {
  const bool on_device = dynamic_cast<const DeviceError*>(&error) != nullptr;
  return {.kind = on_device ? Failure::Kind::device : Failure::Kind::serialization,
          .text = fmt::format("it ran, but its result cannot be sent: {}", error.what()),
          .ran = true};
}

[[gnu::noinline]] detail::Ref<MessageReferences> list_references(Encoded& result, const Link& link) {
  auto refs = detail::make_ref<MessageReferences>();
  refs->listed = std::move(result.references);
  refs->encode(link.engine().references(), nullptr, {}, result.preamble, result.frame);
  transport::check_outgoing(result.frame, link.peer_intake());
  return refs;
}

}  // namespace

Answer::Serving::Serving(Answer& answer) noexcept : slot_(being_served) { slot_ = &answer; }
void Answer::Serving::end_early() noexcept { being_served = nullptr; }

Answer::Lending::Lending(Answer* lender) noexcept {
  if (lender == nullptr || lender->lineage().forked()) return;
  if (lender->link().engine().turns().lend(lender->turns)) lender_ = lender;
}

Answer::Lending::~Lending() {
  if (lender_ != nullptr && !lender_->lineage().forked())
    lender_->link().engine().turns().reclaim(lender_->turns);
}

HandlerMarks::Blocked::Blocked(Stage stage, std::uint64_t other) noexcept {
  Answer* const answer = being_served != nullptr ? &being_served->listed() : nullptr;
  if (answer == nullptr || answer->marks.stage.get() != Stage::running) return;
  // A coroutine may get here on its loop just before its handler returns, and must not undo that mark.
  if (answer->marks.thread.get() != this_thread_id()) return;
  marks_ = &answer->marks;
  marks_->other.set(other);
  marks_->stage.set(stage);
}

[[gnu::hot]] Answer::Answer(std::shared_ptr<Link> link, const Function* function,
                            const serde::Preamble& preamble, std::uint64_t charge) noexcept
    : id(preamble.id),
      timing{.start = core::coarse_now()},
      queue(preamble.function),
      items(is_for_stream(preamble) ? std::make_unique<ItemSender>(*link, *this) : nullptr),
      link_(std::move(link)),
      function_(function),
      function_id_(preamble.function),
      deadline_(deadline_of(preamble, timing.start)),
      one_way_(preamble.kind == serde::Kind::one_way),
      has_destination_((preamble.flags & serde::Preamble::kHasDestination) != 0),
      credit_(share_of(link_->engine().credit_bytes(), charge)) {}

[[gnu::hot]] Answer::~Answer() {
  if (!one_way_ && !answered_.load(std::memory_order_relaxed))
    Answer::refuse(Failure::from(
        std::make_exception_ptr(UsageError("the handler dropped its Responder without answering"))));
  on_answered();
  if (lineage().forked()) return;
  if (is_listed_one_way_) link_->incoming().unlist(*this);
  assert(!turns.is_waiting && !turns.holds_function && !turns.holds_object);
  assert((credit_ == 0 && position == nullptr) || link_->closed() || link_->engine().closing());
}

Answer* Answer::on_this_thread() noexcept { return being_served; }

std::uint64_t Answer::key() const noexcept { return link_->stats().key_of_served(id); }

// Nobody waits for a one-way call, or for one that is answered already.
Duration Answer::time_left() const noexcept {
  return one_way_ || is_answered() || lineage().forked() ? kNoTimeout : remaining();
}

[[gnu::hot]] void Answer::reply(const Value& result, detail::Guard guard) noexcept {
  // A turn lasts until its handler's result is written. That of an object does not guard what others share.
  if (turns.of_function != nullptr && turns.shared_as == 0 && being_served == this)
    guard = detail::Guard::sender;
  try {
    if (claim_for_result()) {
      Encoded encoded = maker ? keep(result) : encode(result, guard);
      send(encoded);
    }
  } catch (const std::exception& error) {
    send(failure_to_send(error));
  }
  on_answered();
}

Encoded Answer::keep(const Value& result) const {
  maker->keep(core::without_views(result));
  return encode(Value(), detail::Guard::none);
}

bool Answer::wants_result() const noexcept {
  return !one_way_ && !maker && !is_batch() && !cancelled_.load(std::memory_order_relaxed) &&
         !lineage().forked();
}

[[gnu::hot]] Encoded Answer::encode(const Value& result, detail::Guard guard) const {
  Engine& engine = link_->engine();
  const core::TraceScope encoding(link_->tracer(), core::Category::encode, function_->name);
  std::optional<Mode> mode = maker ? std::nullopt : overload->mode;
  // Only a pickle's head describes all of its tensors.
  if (has_destination_ && !mode) mode = Mode::pickle;
  Encoded encoded;
  const PeerSizeLimits size_limits(*link_);
  serde::encode({&result, result.is_none() ? 0U : 1U},
                {mode, engine.checksums(), &encoded.references, &size_limits}, encoded.preamble,
                encoded.frame);
  transport::check_outgoing(encoded.frame, link_->peer_intake());
  if (!encoded.frame.parts.empty()) prepare_parts(encoded.frame, result, guard);
  return encoded;
}

void Answer::prepare_parts(Frame& frame, const Value& result, detail::Guard guard) const {
  Engine& engine = link_->engine();
  keep_shared_gifts({&result, 1}, frame);
  const bool is_guarded = guard == detail::Guard::sender;
  engine.stage(frame, is_guarded ? core::Staging::while_sender_waits : core::Staging::at_once);
  if (!is_guarded && may_change(frame))
    engine.capturer().capture_for(link_->send_allocator(), frame, {&result, 1});
}

void Answer::reply(Encoded& result) noexcept {
  try {
    if (claim_for_result()) {
      transport::check_outgoing(result.frame, link_->peer_intake());
      send(result);
    }
  } catch (const std::exception& error) {
    send(failure_to_send(error));
  }
  on_answered();
}

bool Answer::begin_stream() noexcept {
  if (items && items->begin()) return true;
  refuse(items ? Failure{Failure::Kind::overloaded,
                         fmt::format("the peer has {} streams open for this caller already", kMostStreams)}
               : Failure{Failure::Kind::wrong_arguments,
                         "it is a generator, whose items only `stream` can take"});
  return false;
}

// The generator goes on while the item waits, so not even a view may be left as it is.
detail::AfterItem Answer::send_item(const Value& item) noexcept try {
  Encoded encoded = core::has_views(item) ? encode(core::without_views(item), detail::Guard::none)
                                          : encode(item, detail::Guard::none);
  return send_item(encoded);
} catch (const std::exception& error) {
  return fail_item(failure_to_send(error));
}

detail::AfterItem Answer::send_item(Encoded& item) noexcept try {
  if (lineage().forked() || cancelled()) return detail::AfterItem::stop;
  const detail::AfterItem next = items->send(item);
  const bool gives_way =
      next == detail::AfterItem::go_on && !turns.empty() && link_->engine().turns().is_wanted(turns);
  return gives_way ? detail::AfterItem::pause : next;
} catch (const std::exception& error) {
  return fail_item(failure_to_send(error));
}

detail::AfterItem Answer::fail_item(Failure failure) noexcept {
  items->failure = std::move(failure);
  return detail::AfterItem::stop;
}

// What waits for a slow consumer holds nothing that another call needs. A generator that the task resumes is
// still this call's handler, so that its blocking calls keep their deadline and may come back to its object.
void Answer::pause(std::unique_ptr<Task> resume) noexcept {
  free_credit();
  release_turns();
  if (!resume->only_posts_others()) {
    resume = detail::make_task([self = detail::Ref<Answer>::to(*this), generator = std::move(resume)] {
      const Serving serving(*self);
      generator->run();
    });
  }
  items->when_room(
      make_trigger([self = detail::Ref<Answer>::to(*this), resume = std::move(resume)]() mutable {
        Engine& engine = self->link().engine();
        if (self->turns.empty() || engine.turns().acquire(self->turns, [&] { return std::move(resume); }))
          engine.scheduler().post_or_run(std::move(resume));
      }));
}

// Without room among the parked replies, waiting here is the back-pressure.
void Answer::reply_without_waiting(Encoded result, std::unique_ptr<Task> then) noexcept {
  const std::uint64_t bytes = result.frame.size();
  if (bytes <= kTakenAtOnce && !link_->incoming().has_slow_reader()) {
    reply(result);
    return then->run();
  }
  const bool has_room = parked_bytes_ != 0 || !link_->incoming().park(bytes);
  if (has_room && parked_bytes_ == 0) parked_bytes_ = static_cast<std::int64_t>(bytes);
  const auto sent = detail::make_ref<detail::Pending>();
  link_->incoming().answer_in_background(
      detail::make_task([self = detail::Ref<Answer>::to(*this), result = std::move(result),
                         then = std::move(then), sent]() mutable {
        self->reply(result);
        then->run();
        sent->finish();
      }));
  if (!has_room) sent->sleep(kNoTimeout);
}

void Answer::reply_without_waiting(const Value& result) noexcept try {
  if (!wants_result()) return reply(result, detail::Guard::none);
  reply_without_waiting(encode(result, detail::Guard::none), detail::make_task([] {}));
} catch (const std::exception& error) {
  refuse(failure_to_send(error));
}

void Answer::refuse_to_start() noexcept try { throw; } catch (const WrongArgumentsError& error) {
  refuse({Failure::Kind::wrong_arguments, error.what()});
} catch (const SerializationError& error) {
  refuse({Failure::Kind::serialization, fmt::format("the peer cannot read its arguments: {}", error.what())});
} catch (const DeviceError& error) {
  refuse({Failure::Kind::device, fmt::format("it did not run: {}", error.what())});
} catch (...) {
  fail(std::current_exception());
}

std::optional<Failure> Answer::park(const Encoded& result) {
  // A copy is offered to its connection, and what is borrowed or shared takes no memory.
  std::uint64_t bytes = 0;
  for (const Frame::Part& part : result.frame.parts) {
    const detail::Storage* storage = part.buffer.storage();
    if (core::is_on_device(part) || (storage != nullptr && storage->offered())) bytes += part.buffer.size();
  }
  std::optional<Failure> refusal = link_->incoming().park(bytes);
  if (!refusal) parked_bytes_ = static_cast<std::int64_t>(bytes);
  return refusal;
}

void Answer::refuse(const Failure& failure) noexcept {
  // What a generator throws as it is stopped is not why its stream has ended.
  if (claim()) items && items->has_begun() && cancelled() ? send(stopped()) : send(failure);
  on_answered();
}

// The sender of a one-way call may have left on purpose.
[[gnu::hot]] bool Answer::cancelled() const noexcept {
  return cancelled_.load(std::memory_order_relaxed) || (link_->closed() && !one_way_) ||
         link_->engine().closing() || core::coarse_now() > deadline_;
}

Duration Answer::remaining() const noexcept {
  return std::max(core::time_until(deadline_), Duration::zero());
}

int Answer::caller() const noexcept { return link_->peer_rank(); }

void Answer::release_turns(bool ends_task) noexcept {
  if (!turns.empty() && !lineage().forked()) link_->engine().turns().release(turns, ends_task);
}

bool Answer::is_fetch() const noexcept {
  constexpr std::uint64_t kId = serde::function_id(detail::kFetch);
  return function_id_ == kId;
}

[[gnu::hot]] void Answer::on_handler_end() noexcept {
  if (!keeps_turns_.load(std::memory_order_relaxed)) release_turns(true);
  if (keeps_credit_ && link_->engine().scheduler().runs_one_at_a_time()) link_->incoming().set_aside(*this);
  if (one_way_) {
    // It leaves the link's list here, which spares a lock, unless something such as a coroutine goes on with
    // it.
    is_listed_one_way_ = !unique();
    return link_->incoming().end_one_way(*this, keeps_credit_ ? 0 : swap(credit_, 0), is_listed_one_way_);
  }
  if (!keeps_credit_) free_credit();
}

void Answer::free_credit() noexcept {
  if (credit_.load(std::memory_order_relaxed) != 0 && !lineage().forked())
    link_->incoming().free_credit(*this, swap(credit_, 0));
}

// Relaxed: one thread gets the old value, which stands for no other data. Unless a Responder is about, there
// is only one thread, and no need for a locked instruction.
template <class T>
T Answer::swap(std::atomic<T>& word, std::type_identity_t<T> value) noexcept {
  if (!unique()) return word.exchange(value, std::memory_order_relaxed);
  const T old = word.load(std::memory_order_relaxed);
  word.store(value, std::memory_order_relaxed);
  return old;
}

bool Answer::claim() noexcept {
  if (lineage().forked() || swap(answered_, true)) return false;
  if (const std::int64_t parked = parked_bytes_.load(std::memory_order_relaxed))
    link_->incoming().unpark(parked);
  return true;
}

// Also returns false if the caller wants none. A stream that was stopped must not look complete.
bool Answer::claim_for_result() noexcept {
  if (!claim() || one_way_) return false;
  if (!(items ? cancelled() : cancelled_.load(std::memory_order_relaxed))) return true;
  send(stopped());
  return false;
}

[[gnu::always_inline]] inline void Answer::send(Encoded& result) {
  // The value has been copied, so a slow reader holds up no serial function.
  if (is_fetch()) release_turns();
  if (items && items->failure) return send(*items->failure);
  if (items && !items->has_begun())
    return send({.kind = Failure::Kind::serialization, .text = "it ran, but is no generator", .ran = true});
  if (const std::optional<Failure> refusal = link_->incoming().refusal_to_send(result.frame.size()))
    return send(*refusal);
  result.preamble.kind = serde::Kind::reply;
  result.preamble.id = id;
  const detail::Ref<MessageReferences> refs =
      result.references.empty() ? detail::Ref<MessageReferences>() : list_references(result, *link_);
  const Scheduler::Replying replying(being_served == this, result.preamble.body_bytes <= kQuicklyWritten);
  link_->incoming().answer(*this, result.preamble, result.frame, swap(credit_, 0), refs.get());
}

void Answer::send(const Failure& failure) noexcept {
  // After these two the creator may call again, and it says so if it does not.
  if (maker && failure.kind != Failure::Kind::expired && failure.kind != Failure::Kind::overloaded)
    maker->fail(failure);
  // Leaving is what makes calls fail now. The link is about to close, which tells the caller just that.
  if (link_->engine().closing()) return link_->incoming().leave_unanswered(id);
  serde::Preamble preamble{.kind = one_way_ ? serde::Kind::one_way_failure : serde::Kind::failure,
                           .id = id,
                           .function = function_id_};
  Frame frame;
  encode_failure(failure, link_->peer_intake().limits.max_message_bytes, preamble, frame);
  link_->incoming().answer(*this, preamble, frame, swap(credit_, 0), nullptr);
}

}  // namespace rpc

ServedCall ServedCall::current() {
  if (rpc::being_served == nullptr)
    throw UsageError("no call is being served on this thread: ask in the handler, and pass the result on");
  return ServedCall(detail::Ref<detail::Invocation>::to(*rpc::being_served));
}

}  // namespace tensorcall
