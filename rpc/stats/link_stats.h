// What a link tells of its calls: statistics, and events for the trace. Calls need the link's lock, except as
// said.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <typeinfo>

#include <tensorcall/stats.h>
#include <tensorcall/transport.h>

#include "core/trace/tracer.h"
#include "rpc/stats/call_stats.h"

namespace tensorcall::rpc {

class Answer;
struct Call;
struct Function;

class LinkStats {
 public:
  // The tracer may be null.
  LinkStats(core::Tracer* tracer, int peer_rank) noexcept : tracer_(tracer), peer_rank_(peer_rank) {}

  // It needs no lock.
  core::Tracer* tracer() const noexcept { return tracer_; }
  // Random numbers that both ends know, by which a trace tells this connection's calls from all others.
  void set_tags(std::uint64_t own, std::uint64_t peers) noexcept {
    own_tag_ = own;
    peer_tag_ = peers;
  }

  // So a call has the same key at both ends. These need no lock once there are calls.
  std::uint64_t key_of_made(std::uint64_t id) const noexcept { return own_tag_ + 2 * id; }
  std::uint64_t key_of_served(std::uint64_t id) const noexcept { return peer_tag_ + 2 * id; }

  void on_sent(const serde::Preamble& preamble) noexcept { count(sent_, preamble); }
  void on_received(const serde::Preamble& preamble) noexcept {
    count(received_, preamble);
    if (tracer_ != nullptr)
      tracer_->bytes_received.fetch_add(sizeof preamble + preamble.body_bytes, std::memory_order_relaxed);
  }
  void on_close(Connection::Traffic traffic) noexcept;

  void on_call(Call& call);
  void on_reply(const Call& call) noexcept;
  void on_call_end(Call& call, bool has_failed);
  void on_failed_sends(std::uint64_t count) noexcept { failed_sends_ += count; }
  void on_one_way_failure(std::uint64_t id, std::string_view name) {
    by_function_.of(id, name).made.add_error();
  }

  // The function is null if none has the preamble's id.
  void on_request(Answer& answer, const Function* function, const serde::Preamble& preamble,
                  std::size_t buffers);
  static void on_answer(Answer& answer, const serde::Preamble& preamble, std::size_t buffers);
  static void on_one_way_end(const Answer& answer);

  // `traffic` is that of the connection that is open, if any.
  void add_to(PeerStats& stats, StatsByFunction& by_function, Connection::Traffic traffic) const;

  // These are for a traced link. They are cold, so that the others do not pay for their stack frames.
  [[gnu::cold]] void trace_send(const serde::Preamble& preamble, core::Time start) const;
  [[gnu::cold]] void trace_transfer(core::Time start) const;
  [[gnu::cold]] void trace_backlog(const Call& call, core::Time end) const;
  // `what` continues a sentence that begins with the call. Without a start, the failure is an instant.
  [[gnu::cold]] void trace_failure(std::string_view function, std::optional<core::Time> start,
                                   const std::type_info& error, std::string_view what) const noexcept;
  // For the failure that the peer has sent in that frame.
  [[gnu::cold]] void trace_failure(std::string_view function, std::optional<core::Time> start,
                                   const Frame& frame) const noexcept;
  // Within the handler's span. It needs no lock.
  [[gnu::cold]] void trace_handler_start(const Answer& answer) const noexcept;

 private:
  static void count(PeerStats::Direction& direction, const serde::Preamble& preamble) noexcept {
    if (preamble.kind <= serde::Kind::reply)
      ++direction.messages_by_mode[static_cast<std::size_t>(preamble.mode)];
  }
  void start_timing(Timing& timing, FunctionCounters& account, Counters& counters) const noexcept;
  [[gnu::cold]] void trace_start(const Call& call) const;
  [[gnu::cold]] void trace_reply(const Call& call) const noexcept;

  core::Tracer* const tracer_;
  const int peer_rank_;
  std::uint64_t own_tag_ = 0;
  std::uint64_t peer_tag_ = 0;
  PeerStats::Direction sent_;
  PeerStats::Direction received_;
  std::uint64_t failed_sends_ = 0;
  StatsByFunction by_function_;
};

}  // namespace tensorcall::rpc
