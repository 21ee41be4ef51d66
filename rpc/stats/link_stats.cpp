#include "rpc/stats/link_stats.h"

#include <fmt/core.h>

#include "rpc/client/call.h"
#include "rpc/message/failure.h"
#include "rpc/server/answer.h"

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

void LinkStats::on_close(Connection::Traffic traffic) noexcept {
  sent_.wire_bytes = traffic.sent;
  received_.wire_bytes = traffic.received;
}

void LinkStats::add_to(PeerStats& stats, StatsByFunction& by_function, Connection::Traffic traffic) const {
  accumulate(stats.sent, sent_, traffic.sent);
  accumulate(stats.received, received_, traffic.received);
  stats.failed_sends += failed_sends_;
  by_function.add(by_function_);
}

void LinkStats::trace_backlog(const Call& call, core::Time end) const {
  tracer_->record({.type = TraceEvent::Type::flight,
                   .category = Category::queue,
                   .name = "backlog",
                   .function = call.function,
                   .start = call.timing.start,
                   .end = end,
                   .id = reinterpret_cast<std::uintptr_t>(&call),
                   .peer = peer_rank_});
}

void LinkStats::trace_failure(std::string_view function, std::optional<core::Time> start,
                              const std::type_info& error, std::string_view what) const noexcept {
  const std::string type = core::name_of(error);
  const core::Time now = core::Clock::now();
  tracer_->record({.type = TraceEvent::Type::flight,
                   .category = Category::failure,
                   .name = fmt::format("{}: {}", type.substr(type.rfind(':') + 1), what),
                   .function = std::string(function),
                   .start = start.value_or(now),
                   .end = now,
                   // Viewers pair the two ends by it, and failures may overlap.
                   .id = static_cast<std::uint64_t>(now.time_since_epoch().count()),
                   .peer = peer_rank_});
}

void LinkStats::trace_failure(std::string_view function, std::optional<core::Time> start,
                              const Frame& frame) const noexcept try {
  Failure failure = decode_failure(frame);
  failure.traceback.clear();
  failure.raise("call");
} catch (const std::exception& error) {
  constexpr std::string_view kSubject = "the call ";
  const std::string_view message = error.what();
  trace_failure(function, start, typeid(error),
                message.substr(message.starts_with(kSubject) ? kSubject.size() : 0));
}

void LinkStats::trace_handler_start(const Answer& answer) const noexcept {
  tracer_->record({.type = TraceEvent::Type::arrow_to, .id = peer_tag_ + 2 * answer.id});
}

// A request's arrow has an even number, and its reply's the next.
void LinkStats::trace_send(const serde::Preamble& preamble, core::Time start) const {
  if (preamble.kind > Kind::failure) return;
  const bool is_request = preamble.kind <= Kind::one_way;
  tracer_->bytes_sent.fetch_add(sizeof preamble + preamble.body_bytes, std::memory_order_relaxed);
  tracer_->record({.category = Category::transfer,
                   .start = start,
                   .end = core::Clock::now(),
                   .peer = peer_rank_,
                   .value = static_cast<double>(preamble.body_bytes)});
  if (preamble.kind == Kind::item) return;
  tracer_->record({.type = TraceEvent::Type::arrow_from,
                   .name = is_request ? "" : "reply",
                   .start = start + Duration(1),
                   .id = is_request ? own_tag_ + 2 * preamble.id : peer_tag_ + 2 * preamble.id + 1});
}

void LinkStats::trace_transfer(core::Time start) const {
  tracer_->record(
      {.category = Category::transfer, .start = start, .end = core::Clock::now(), .peer = peer_rank_});
}

void LinkStats::start_timing(Timing& timing, FunctionCounters& account, Counters& counters) const noexcept {
  timing.account = &account;
  timing.weight = counters.begin_call();
  if (timing.weight != 0 || tracer_ != nullptr) timing.start = core::Clock::now();
}

void LinkStats::on_call(Call& call) {
  FunctionCounters& account = by_function_.of(call.preamble.function, call.function);
  start_timing(call.timing, account, account.made);
  if (tracer_ != nullptr) trace_start(call);
}

// A call that has no result has no latency, and a one-way call's is that of writing it.
void LinkStats::on_call_end(Call& call, bool has_failed) {
  Counters& counters = call.timing.account->made;
  has_failed ? counters.add_error() : stop_clock(counters, call.timing);
  if (tracer_ != nullptr) tracer_->close(&call);
}

void LinkStats::trace_start(const Call& call) const {
  tracer_->open(&call, {.type = TraceEvent::Type::flight,
                        .name = call.function,
                        .start = call.timing.start,
                        .peer = peer_rank_});
}

void LinkStats::on_reply(const Call& call) noexcept {
  call.timing.account->made.add_received(call.preamble, call.frame.buffer_count());
  if (tracer_ != nullptr) trace_reply(call);
}

void LinkStats::trace_reply(const Call& call) const noexcept {
  tracer_->record({.type = TraceEvent::Type::arrow_to, .name = "reply", .id = own_tag_ + 2 * call.id + 1});
  if (call.preamble.kind == Kind::failure) trace_failure(call.function, call.timing.start, call.frame);
}

// A peer can make up any number of ids.
void LinkStats::on_request(Answer& answer, const Function* function, const serde::Preamble& preamble,
                           std::size_t buffers) {
  constexpr std::string_view kUnknown = "(unknown)";
  FunctionCounters& account = function != nullptr ? by_function_.of(function->id, function->name)
                                                  : by_function_.of(serde::function_id(kUnknown), kUnknown);
  account.served.add_received(preamble, buffers);
  start_timing(answer.timing, account, account.served);
}

void LinkStats::on_answer(Answer& answer, const serde::Preamble& preamble, std::size_t buffers) {
  Counters& counters = answer.timing.account->served;
  counters.add_sent(preamble, buffers);
  preamble.kind == Kind::reply ? stop_clock(counters, answer.timing) : counters.add_error();
  answer.timing.weight = 0;
}

void LinkStats::on_one_way_end(const Answer& answer) {
  stop_clock(answer.timing.account->served, answer.timing);
}

}  // namespace tensorcall::rpc
