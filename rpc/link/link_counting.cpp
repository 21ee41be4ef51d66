// What a link tells of its calls: statistics, and events for the trace. All but the first two run under its
// lock.

#include "rpc/engine.h"
#include "rpc/link/link.h"

namespace tensorcall::rpc {
namespace {

using core::Category;
using core::TraceEvent;
using serde::Kind;

void accumulate(PeerStats::Direction& total, const PeerStats::Direction& part,
                std::uint64_t open_bytes) noexcept {
  total.wire_bytes += part.wire_bytes + open_bytes;
  for (std::size_t i = 0; i < part.messages_by_mode.size(); ++i)
    total.messages_by_mode[i] += part.messages_by_mode[i];
}

void stop_clock(Counters& counters, const Timing& timing) {
  if (timing.weight != 0) counters.add_time(core::Clock::now() - timing.start, timing.weight);
}

}  // namespace

void Link::add_stats(PeerStats& stats, StatsByFunction& by_function) noexcept {
  locked([&] {
    const Connection::Traffic traffic = connection_ ? (*connection_)->traffic() : Connection::Traffic();
    accumulate(stats.sent, stats_.sent, traffic.sent);
    accumulate(stats.received, stats_.received, traffic.received);
    stats.failed_sends += stats_.failed_sends;
    stats.backlog_calls += backlog_.size();
    stats.backlog_bytes += backlog_bytes_;
    by_function.add(counters_);

    const core::Time now = core::Clock::now();
    const auto add_open = [&](const Timing& timing, Counters FunctionCounters::*direction) {
      const std::string& name = timing.account->function;
      (by_function.of(serde::function_id(name), name).*direction).add_open_call(now - timing.start);
    };
    for (const Call* call : calls_.list()) add_open(call->timing, &FunctionCounters::made);
    for (const auto& call : backlog_) add_open(call->timing, &FunctionCounters::made);
    for (const Answer* answer : unanswered_.list()) add_open(answer->timing, &FunctionCounters::served);
  });
}

void Link::trace_handler_start(const Answer& answer) const noexcept {
  tracer_->record({.type = TraceEvent::Type::arrow_to, .id = peer_tag_ + 2 * answer.id});
}

// A request's arrow has an even number, and its reply's the next.
bool Link::traced_send(const serde::Preamble& preamble, Frame& frame, bool more) {
  const core::Time start = core::Clock::now();
  const bool done = (*connection_)->send(frame, more);
  if (preamble.kind > Kind::failure) return done;
  const bool is_request = preamble.kind <= Kind::one_way;
  tracer_->bytes_sent.fetch_add(sizeof preamble + preamble.body_bytes, std::memory_order_relaxed);
  tracer_->record({.category = Category::transfer,
                   .start = start,
                   .end = core::Clock::now(),
                   .peer = peer_rank_,
                   .value = static_cast<double>(preamble.body_bytes)});
  tracer_->record({.type = TraceEvent::Type::arrow_from,
                   .name = is_request ? "" : "reply",
                   .start = start + Duration(1),
                   .id = is_request ? own_tag_ + 2 * preamble.id : peer_tag_ + 2 * preamble.id + 1});
  return done;
}

// Nothing is recorded for an empty poll.
Link::Activity Link::traced_pump() {
  const core::Time start = core::Clock::now();
  const Activity activity = move_frames();
  if (activity != Activity::none)
    tracer_->record(
        {.category = Category::transfer, .start = start, .end = core::Clock::now(), .peer = peer_rank_});
  return activity;
}

void Link::start_timing(Timing& timing, FunctionCounters& account, Counters& counters) const noexcept {
  timing.account = &account;
  timing.weight = counters.begin_call();
  if (timing.weight != 0 || tracer_ != nullptr) timing.start = core::Clock::now();
}

void Link::count_call(Call& call) {
  FunctionCounters& account = counters_.of(call.preamble.function, call.function);
  start_timing(call.timing, account, account.made);
  if (tracer_ != nullptr) trace_start(call);
}

// A call that has no result has no latency, and a one-way call's is that of writing it.
void Link::count_end(Call& call, bool has_failed) {
  Counters& counters = call.timing.account->made;
  has_failed ? counters.add_error() : stop_clock(counters, call.timing);
  if (tracer_ != nullptr) tracer_->close(&call);
}

void Link::trace_start(const Call& call) const {
  tracer_->open(&call, {.type = TraceEvent::Type::flight,
                        .name = call.function,
                        .start = call.timing.start,
                        .peer = peer_rank_});
}

void Link::count_reply(const Call& call) noexcept {
  call.timing.account->made.add_received(call.preamble, call.frame.buffer_count());
  if (tracer_ != nullptr) trace_reply(call);
}

void Link::trace_reply(const Call& call) const noexcept {
  tracer_->record({.type = TraceEvent::Type::arrow_to, .name = "reply", .id = own_tag_ + 2 * call.id + 1});
}

// A peer can make up any number of ids.
void Link::count_request(Answer& answer, const Function* function, const serde::Preamble& preamble,
                         std::size_t buffers) {
  constexpr std::string_view kUnknown = "(unknown)";
  FunctionCounters& account = function != nullptr ? counters_.of(function->id, function->name)
                                                  : counters_.of(serde::function_id(kUnknown), kUnknown);
  account.served.add_received(preamble, buffers);
  start_timing(answer.timing, account, account.served);
}

void Link::count_answer(Answer& answer, const serde::Preamble& preamble, std::size_t buffers) {
  Counters& counters = answer.timing.account->served;
  counters.add_sent(preamble, buffers);
  preamble.kind == Kind::reply ? stop_clock(counters, answer.timing) : counters.add_error();
  answer.timing.weight = 0;
}

void Link::count_one_way_end(const Answer& answer) {
  stop_clock(answer.timing.account->served, answer.timing);
}

}  // namespace tensorcall::rpc
