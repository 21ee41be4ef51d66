#include "rpc/engine.h"

#include <fmt/core.h>

#include "rpc/client/retried_call.h"
#include "rpc/message/give_check.h"
#include "rpc/message/size_limits.h"
#include "serde/codec.h"

namespace tensorcall::rpc {

using namespace std::chrono_literals;
using detail::CallStyle;

namespace {

// A connection often takes this much at once, which spares the copy. More would be copied under its lock.
constexpr std::uint64_t kWriteFirst = (std::uint64_t{1} << 20) + (std::uint64_t{64} << 10);

// A check of the deadlines looks at every call. A pause of several times that bounds its share of a core.
constexpr Duration kPausePerCall = 200ns;

}  // namespace

Engine::Engine(const Options& options, Stage stage)
    : logger_(options),
      tracer_(options.trace.empty() ? nullptr : std::make_shared<core::Tracer>(options.trace, logger_)),
      call_timeout_(options.call_timeout),
      heartbeat_timeout_(options.heartbeat_timeout),
      spin_(options.spin),
      backlog_bytes_(options.backlog_bytes),
      credit_bytes_(options.credit_bytes),
      checksums_(options.checksums),
      stage_(std::move(stage)),
      intake_{options.limits,
              [this](std::size_t size, Device device) {
                return device.is_cpu() ? pool_.allocate(size) : Intake::allocate_on_host(size, device);
              }},
      control_intake_{{.max_message_bytes = std::uint64_t{64} << 20, .max_tensors = 1}},
      poller_(std::make_shared<Poller>()),
      scheduler_(std::make_shared<Scheduler>(poller_, options.max_running_handlers)) {
  scheduler_->trace_with(tracer_);
}

// The timers only post tasks, so that the event loop never takes a link's lock or frees a user's memory.
void Engine::start(core::EventLoop& loop, std::function<void()> trim) {
  trim_ = std::move(trim);
  main_thread_.set(this_thread_id());
  expiry_timer_ = std::make_unique<core::Timer>(
      loop, [this] { scheduler_->post_urgent(detail::make_task([this] { expire(); })); });
  maintenance_timer_ = std::make_unique<core::Timer>(
      loop, [this] { scheduler_->post_urgent(detail::make_task([this] { maintain(); })); });
  heartbeat_timer_ = std::make_unique<core::Timer>(
      loop, [this] { scheduler_->post_urgent(detail::make_task([this] { beat(); })); });
  scheduler_->start();
  beat_for(heartbeat_timeout_);
  maintenance_timer_->fire_every(1s);
}

void Engine::close(const std::string& reason) {
  std::unique_lock lock(mutex_);
  if (closing_.exchange(true)) return;
  const auto links = std::exchange(links_, {});
  auto expiry_timer = std::move(expiry_timer_);
  auto heartbeat_timer = std::move(heartbeat_timer_);
  auto timed_tasks = std::exchange(timed_tasks_, {});
  lock.unlock();
  expiry_timer.reset();
  heartbeat_timer.reset();
  maintenance_timer_.reset();
  for (const auto& link : links) link->close(reason);
  if (references_) references_->close();
  for (auto& [time, task] : timed_tasks) scheduler_->post_urgent(std::move(task));
}

void Engine::stop() {
  scheduler_->stop();
  // A handler that destroys its own agent is still running. The handlers then go with the engine.
  if (!scheduler_->owns_current_thread()) registry_.drop_handlers();
  pool_.close();
}

void Engine::dismiss_clients() {
  if (const std::lock_guard lock(mutex_); !std::exchange(takes_clients_, false)) return;
  for (const auto& link : open_links()) {
    if (link->is_for_client()) link->close("this agent is leaving its group");
  }
}

std::shared_ptr<Link> Engine::add_link(std::string peer, int peer_rank, Link::Control control,
                                       std::uint64_t peer_incarnation) {
  auto link = std::make_shared<Link>(shared_from_this(), std::move(peer), peer_rank, std::move(control),
                                     peer_incarnation);
  std::unique_lock lock(mutex_);
  if (closing() || (link->is_for_client() && !takes_clients_)) {
    lock.unlock();
    link->close("this agent has left its group");
  } else {
    links_.push_back(link);
  }
  return link;
}

[[gnu::hot]] detail::Ref<detail::Pending> Engine::call(Callee callee, CallStyle style,
                                                       std::string_view function,
                                                       std::span<const Value> arguments,
                                                       const CallOptions& options) {
  auto call = detail::make_ref<Call>(std::move(callee.link), function);
  std::vector<Value> references;
  try {
    const core::TraceScope encoding(tracer_.get(), core::Category::encode, function);
    const PeerSizeLimits size_limits(*call->link, options.timeout.value_or(call_timeout_));
    serde::encode(arguments, {options.mode, checksums_, &references, &size_limits}, call->preamble,
                  call->frame);
  } catch (const SerializationError& error) {
    throw SerializationError(fmt::format("cannot encode the {}: {}", call->describe(), error.what()));
  }
  if (!call->frame.parts.empty()) {
    keep_shared_gifts(arguments, call->frame);
    if (style == CallStyle::async && may_change(call->frame))
      capture(*call, arguments, options.retry.has_value());
  }
  return submit(std::move(call), callee, std::move(references), style, options);
}

Encoded Engine::encode(std::span<const Value> arguments, const CallOptions& options) const {
  const core::TraceScope encoding(tracer_.get(), core::Category::encode);
  Encoded encoded;
  const AnyPeerSizeLimits size_limits(intake_.limits);
  serde::encode(arguments, {options.mode, checksums_, &encoded.references, &size_limits}, encoded.preamble,
                encoded.frame);
  stage(encoded.frame, core::Staging::for_reuse);
  capturer_.capture_for_reuse(encoded.frame, arguments);
  return encoded;
}

// A call that is about to be refused is not worth a copy.
void Engine::capture(Call& call, std::span<const Value> arguments, bool may_retry) const {
  if (may_retry) {
    call.may_change = !call.link->outgoing().has_room_to_retain(call);
    if (!call.may_change) capturer_.capture_for_reuse(call.frame, arguments);
    return;
  }
  const std::uint64_t size = call.frame.size();
  call.is_too_large =
      size > kWriteFirst &&
      (!call.link->outgoing().would_accept(call) ||
       (call.link->has_peer_limits() && size > call.link->peer_intake().limits.max_message_bytes));
  call.may_change = size <= kWriteFirst || call.is_too_large;
  if (!call.may_change) capturer_.capture_for(call.link->send_allocator(), call.frame, arguments);
}

detail::Ref<detail::Pending> Engine::call(Callee callee, CallStyle style, std::string_view function,
                                          const Encoded& arguments, const CallOptions& options) {
  auto call = detail::make_ref<Call>(std::move(callee.link), function);
  call->preamble = arguments.preamble;
  call->frame = arguments.frame;
  call->charge = arguments.relayed_bytes;
  return submit(std::move(call), callee, std::vector(arguments.references), style, options);
}

void Engine::add_references(Call& call, const Callee& callee, std::vector<Value>&& references,
                            CallStyle style, std::uint64_t chain) const {
  call.refs = detail::make_ref<MessageReferences>();
  call.refs->listed = std::move(references);
  call.refs->chain = chain;
  if (callee.result != nullptr) call.result = detail::ReferenceBody::in(*callee.result).id.hash();
  if (callee.subject != nullptr) {
    call.refs->subject = *callee.subject;
    call.subject = detail::ReferenceBody::in(*callee.subject).id.hash();
    call.is_for_method = call.refs->is_for_method = callee.is_for_method;
    // Nobody waits for the call, so its subject has to be held as an argument is.
    if (style == CallStyle::one_way) call.refs->listed.push_back(*callee.subject);
  }
  call.refs->encode(*references_, callee.result, call.function, call.preamble, call.frame);
}

[[gnu::always_inline]] inline detail::Ref<Call> Engine::submit(detail::Ref<Call> call, Callee& callee,
                                                               std::vector<Value>&& references,
                                                               CallStyle style,
                                                               const CallOptions& options) const {
  Answer* const served = Answer::on_this_thread();
  const std::uint64_t chain = style == CallStyle::blocking && served != nullptr ? served->open_chain() : 0;
  if (!references.empty() || callee.subject != nullptr || callee.result != nullptr || chain != 0)
    add_references(*call, callee, std::move(references), style, chain);
  try {
    const bool waits = style == CallStyle::blocking && !options.retry;
    stage(call->frame, waits ? core::Staging::while_sender_waits : core::Staging::at_once);
  } catch (const DeviceError& error) {
    throw DeviceError(fmt::format("the {} was not sent: {}", call->describe(), error.what()));
  }
  call->preamble.function = serde::function_id(call->function);
  const Duration timeout = options.timeout.value_or(call_timeout_);
  if (style == CallStyle::one_way) {
    call->preamble.kind = serde::Kind::one_way;
    // Nobody waits for it, so once it is accepted it expires only if its sender asked for that.
    if (options.timeout) call->timeout = timeout;
    call->link->outgoing().send(*call, timeout);
    return call;
  }

  call->timeout = timeout;
  if (served != nullptr) call->marks.handler.set(served->listed().key());
  if (!options.into.is_none() && callee.result == nullptr) {
    call->destination = std::make_unique<Destination>(options.into);
    call->preamble.flags |= serde::Preamble::kHasDestination;
  }
  if (callee.items != nullptr) {
    call->preamble.flags |= serde::Preamble::kStream;
    call->timeout = options.timeout.value_or(kNoTimeout);
    *callee.items = detail::make_ref<ItemReceiver>(call, options.timeout ? kNoTimeout : timeout);
  } else if (style == CallStyle::blocking) {
    call->is_blocking = true;
    call->nested = scheduler_->owns_current_thread();
    if (served != nullptr && options.timeout != kNoTimeout)
      call->timeout = std::min(timeout, served->time_left());
  }
  const Answer::Lending lending(chain != 0 ? served : nullptr);
  if (options.retry && call->may_change) {
    call->link->outgoing().refuse_to_retain(*call);
  } else if (options.retry) {
    call = RetriedCall::start(*call, *options.retry, std::move(callee.find_again));
    if (style == CallStyle::blocking) call->wait(kNoTimeout);
  } else if (style == CallStyle::blocking) {
    call->link->outgoing().call(*call);
  } else {
    call->link->outgoing().call_async(*call);
  }
  // After an interruption the call goes on, and so does its caller.
  if (style == CallStyle::blocking && !call->ready()) call->abandon();
  return call;
}

// The owner may never have seen the call, and everyone who holds the reference is to get the same error.
void Engine::follow(Call& call, Value result) const {
  if (!call.ready()) call.abandon();
  call.on_end(detail::make_task(
      [call = detail::Ref<Call>::to(call), result = std::move(result), references = references_] {
        const auto report = [&](Failure::Kind kind, const Error& error) {
          references->report(
              detail::ReferenceBody::in(result).id,
              {.kind = kind, .text = fmt::format("the reference has no value, since {}", error.what())});
        };
        try {
          if (const std::exception_ptr error = call->find_error()) std::rethrow_exception(error);
        } catch (const TimeoutError& error) {
          report(Failure::Kind::timed_out, error);
        } catch (const SerializationError& error) {
          report(Failure::Kind::serialization, error);
        } catch (const OverloadedError& error) {
          report(Failure::Kind::overloaded, error);
        } catch (const Error& error) {
          report(Failure::Kind::lost, error);
        }
      }));
}

// One message alone always fits.
bool Engine::fits_credit_and_backlog(std::int64_t held, std::uint64_t more) const noexcept {
  const std::uint64_t wanted = static_cast<std::uint64_t>(held) + more;
  return held == 0 || wanted <= credit_bytes_ || wanted - credit_bytes_ <= backlog_bytes_;
}

// Work moves from links to the scheduler and back while this looks. That shows in the number, so two equal
// results in a row prove that the engine was idle between them.
std::optional<std::uint64_t> Engine::activity_if_idle() {
  std::optional<std::uint64_t> total = scheduler_->activity_if_idle();
  for (const auto& link : open_links()) {
    const auto activity = link->outgoing().activity_if_idle();
    total = total && activity ? std::optional(*total + *activity) : std::nullopt;
  }
  return total;
}

std::size_t Engine::awaited_calls() {
  std::size_t count = 0;
  for (const auto& link : open_links())
    count += link->outgoing().awaited_calls() + link->incoming().awaited_calls();
  return count;
}

void Engine::run_at(core::Time time, std::unique_ptr<Task> task) {
  if (const std::lock_guard lock(mutex_); !closing()) {
    const auto added = timed_tasks_.emplace(time, std::move(task));
    if (added == timed_tasks_.begin()) set_expiry_timer();
    return;
  }
  scheduler_->post_urgent(std::move(task));
}

// Three heartbeats in a row may be late.
void Engine::beat_for(Duration heartbeat_timeout) noexcept {
  const Duration period = std::max<Duration>(heartbeat_timeout / 4, 1ms);
  const std::lock_guard lock(mutex_);
  if (!heartbeat_timer_ || heartbeat_timeout == kNoTimeout || period >= heartbeat_period_) return;
  heartbeat_period_ = period;
  heartbeat_timer_->fire_every(period);
}

std::vector<std::shared_ptr<Link>> Engine::open_links() {
  const std::lock_guard lock(mutex_);
  std::erase_if(links_, [](const auto& link) { return link->closed(); });
  return links_;
}

void Engine::advance_expiry(core::Time deadline) noexcept {
  const std::lock_guard lock(mutex_);
  if (deadline >= next_expiry_.load(std::memory_order_relaxed)) return;
  next_expiry_.store(deadline, std::memory_order_relaxed);
  set_expiry_timer();
}

// Under the lock.
void Engine::set_expiry_timer() noexcept {
  const core::Time time = std::min(next_expiry_.load(std::memory_order_relaxed),
                                   timed_tasks_.empty() ? core::kNever : timed_tasks_.begin()->first);
  if (expiry_timer_ && time != core::kNever) expiry_timer_->fire_at(time);
}

void Engine::expire() {
  const core::Time start = core::Clock::now();
  std::vector<std::unique_ptr<Task>> due;
  std::unique_lock lock(mutex_);
  const bool checks_calls = next_expiry_.load(std::memory_order_relaxed) <= start;
  if (checks_calls) next_expiry_.store(core::kNever, std::memory_order_relaxed);
  while (!timed_tasks_.empty() && timed_tasks_.begin()->first <= start)
    due.push_back(std::move(timed_tasks_.extract(timed_tasks_.begin()).mapped()));
  set_expiry_timer();
  lock.unlock();
  for (auto& task : due) scheduler_->post_urgent(std::move(task));
  if (!checks_calls) return;
  core::Time next = core::kNever;
  Duration pause{};
  for (const auto& link : open_links()) {
    const auto [next_check, calls] = link->outgoing().expire(start);
    next = std::min(next, next_check);
    pause += kPausePerCall * (calls + 1);
  }
  advance_expiry(std::max(next, core::after(pause)));
}

// Time for which this process was itself stopped is not held against its peers.
void Engine::beat() {
  std::unique_lock lock(mutex_);
  const core::Time now = core::Clock::now();
  const Duration elapsed = std::min(now - std::exchange(last_beat_, now), 2 * heartbeat_period_);
  lock.unlock();
  for (const auto& link : open_links()) link->liveness().beat(elapsed, heartbeat_timeout_);
}

void Engine::maintain() {
  for (const auto& link : open_links()) link->maintain();
  if (++maintenance_count_ % core::Arena::kSecondsPerTrim == 0) pool_.trim();
  if (references_) references_->tick();
  poller_->trim();
  trim_();
}

}  // namespace tensorcall::rpc
