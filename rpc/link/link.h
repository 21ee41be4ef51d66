// The calls between this agent and one peer, in both directions, over one connection. A link exists before
// its connection does, and calls wait in its backlog until then.
//
// Thread-safe, under one lock. Whenever that lock is free, the connection is either being polled by a thread,
// or armed to wake the leader, or in a Streak, where the leader looks at it every millisecond. Nothing that a
// user wrote, not even a deleter or a log sink, runs under it.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include <tensorcall/stats.h>
#include <tensorcall/transport.h>

#include "core/trace/tracer.h"
#include "rpc/client/call.h"
#include "rpc/flow/reply_window.h"
#include "rpc/flow/request_credit.h"
#include "rpc/link/id_table.h"
#include "rpc/progress/polled_connection.h"
#include "rpc/progress/streak.h"
#include "rpc/progress/write_batch.h"
#include "rpc/progress/yielding_mutex.h"
#include "rpc/server/arrival_order.h"
#include "rpc/server/request.h"

namespace tensorcall::rpc {

class Engine;

// What the peer said in the handshake that it accepts.
struct PeerLimits {
  std::uint64_t credit_bytes = 0;
  Limits limits;
  Duration heartbeat_timeout = kNoTimeout;
  // Random numbers that both ends know, by which a trace tells this connection's calls from all others.
  std::uint64_t own_tag = 0;
  std::uint64_t peer_tag = 0;
};

class Link final : public Source, public std::enable_shared_from_this<Link> {
 public:
  // For a link that carries membership messages. All run under the link's lock.
  struct Control {
    std::function<void(Link&)> on_open;
    std::function<void(Link&, std::string)> on_message;
    std::function<void(Link&, std::string)> on_close;
  };

  // `peer` names the peer in messages.
  Link(std::shared_ptr<Engine> engine, std::string peer, int peer_rank, Control control,
       std::uint64_t peer_incarnation);

  Engine& engine() const noexcept { return *engine_; }
  const std::string& peer() const noexcept { return peer_; }
  int peer_rank() const noexcept { return peer_rank_; }
  std::uint64_t peer_incarnation() const noexcept { return peer_incarnation_; }
  bool closed() const noexcept { return closed_.load(std::memory_order_relaxed); }

  // link.cpp: the connection.

  void attach(std::unique_ptr<Connection> connection, const PeerLimits& peer_limits) noexcept;
  // Fails every call with a PeerLostError that gives the reason.
  void close(const std::string& reason) noexcept;
  // These arrive in order.
  void send_control(std::string_view message) noexcept;
  // About once a second.
  void maintain() noexcept;

  // For copies that are made for this link. It is empty until there is a connection, and it takes no lock.
  const Connection::Allocator& send_allocator() const noexcept;
  // Whether there has been a connection, and so `peer_intake` may be read without the lock.
  bool has_peer_limits() const noexcept { return has_send_allocator_.load(std::memory_order_acquire); }

  // link_polling.cpp: who polls the connection.

  // Polls it on this thread for a while, then sleeps. Returns whether the result is ready.
  bool wait(detail::Pending& result, Duration timeout) noexcept;

  // link_counting.cpp: statistics and the trace.

  void add_stats(PeerStats& stats, StatsByFunction& by_function) noexcept;
  // Null if the agent is not traced.
  core::Tracer* tracer() const noexcept { return tracer_; }
  // Within the handler's span.
  [[gnu::cold]] void trace_handler_start(const Answer& answer) const noexcept;

  // link_calling.cpp: this agent's calls. Each takes an encoded call.

  // Returns when the call is ready, or on a core::Interruption.
  void call(Call& call) noexcept;
  void call_async(Call& call) noexcept;
  // Whether that would find room in the backlog just now.
  bool would_accept(const Call& call) noexcept;
  // Calls that may be retried keep their requests until they end, also while they are in no backlog. They may
  // have as much as the credit and the backlog hold together.
  bool has_room_to_retain(const Call& call) const noexcept;
  void count_retained(std::int64_t bytes) noexcept {
    retained_bytes_.fetch_add(bytes, std::memory_order_relaxed);
  }
  void refuse_to_retain(Call& call) noexcept;
  // Returns when the caller's memory is no longer needed. Waits for room in the backlog for `patience`.
  void send(Call& call, Duration patience) noexcept;
  void end_borrow(Call& call) noexcept;
  // Returns false if the call has ended already.
  bool cancel(Call& call) noexcept;
  // Fails the calls whose deadline has passed, and returns the next deadline.
  core::Time expire(core::Time now) noexcept;
  // If every call has ended, and its request has been dealt with by the peer: how many there have been.
  std::optional<std::uint64_t> activity_if_idle() noexcept;
  // Whether a one-way call may not have reached the peer yet.
  bool has_unconfirmed_sends() noexcept;
  // Those that have been written have all arrived.
  void confirm_sends() noexcept;
  // Calls in either direction whose caller still waits.
  std::size_t awaited_calls() noexcept;

  // link_serving.cpp: the peer's calls.

  const Intake& peer_intake() const noexcept { return peer_intake_; }
  // Sends a reply or a failure, and returns when its memory may change. The references may be null.
  void answer(Answer& call, serde::Preamble& preamble, Frame& frame, std::uint64_t credit,
              const MessageReferences* refs) noexcept;
  // Null unless a reply of that size must be dropped, since the peer has stopped reading and has as much
  // unread as the credit and the backlog hold together.
  std::optional<Failure> refusal_to_send(std::uint64_t bytes) const {
    return has_stalled_reader_.load(std::memory_order_relaxed) ? overload(bytes) : std::nullopt;
  }
  // Replies that are made ahead of their sending may have as much again. These take no lock.
  std::optional<Failure> park(std::uint64_t bytes);
  void unpark(std::int64_t bytes) noexcept { parked_bytes_.fetch_sub(bytes, std::memory_order_relaxed); }
  void free_credit(std::uint64_t credit, const Answer* finished_one_way) noexcept;
  void leave_unanswered(std::uint64_t id) noexcept;
  // Moves from the request and returns true if it must wait until the peer has read earlier replies.
  bool pauses(Request& request) noexcept {
    return has_paused_.load(std::memory_order_relaxed) && pause(request);
  }

  // link_watching.cpp: whether the peer is there.

  // Sends a heartbeat, or closes the link if the peer's silence adds up to `timeout`.
  void beat(Duration elapsed, Duration timeout) noexcept;
  // Has the peer start no more calls. Call it until it returns true, which it does once those it made have
  // ended.
  bool drain() noexcept;
  // Whether the peer has asked that of this agent.
  bool peer_is_leaving() noexcept;

 private:
  // What must wait until the lock is released.
  struct AfterUnlock {
    std::vector<Frame> frames;
    std::vector<std::string> warnings;
    std::unique_ptr<Connection> connection;
    std::map<std::uint64_t, std::unique_ptr<Request>> requests;
  };

  static constexpr const char* kLeaving = "the peer is leaving the group";

  enum class Activity : std::uint8_t { none, replies, requests, bulk };

  // Runs `work` under the lock. If it throws, the link closes.
  template <class Work>
  void locked(Work&& work) noexcept {
    mutex_.lock();
    run_and_unlock(work);
  }
  template <class Work>
  void run_and_unlock(Work&& work) noexcept {
    try {
      work();
      if (connection_ && watchers_ == 0) connection_->arm();
    } catch (const std::exception& error) {
      shut(error.what());
    }
    unlock();
  }
  void unlock() noexcept;
  AfterUnlock& after_unlock();

  Duration poll(Cause cause) noexcept override;
  void watch() noexcept override;
  void unwatch() noexcept override;
  bool on_reminder() noexcept override;
  void add_watcher();
  void begin_wait();
  void end_wait() noexcept;
  void linger(core::Time now);
  void stop_lingering() noexcept { watchers_ -= std::exchange(lingers_, false) ? 1 : 0; }
  void break_streak() noexcept {
    streak_.break_off();
    stop_lingering();
  }
  bool spin_then_sleep(detail::Pending& result, Duration timeout) noexcept;
  void wait_while_writing(detail::Pending& written) noexcept;
  Duration patience() const noexcept;
  Activity pump() { return tracer_ == nullptr ? move_frames() : traced_pump(); }
  Activity move_frames();
  void retire_written();
  void receive(const serde::Preamble& preamble, Frame& frame);
  void on_control(std::uint64_t id, const Frame& frame);
  bool transmit(serde::Preamble& preamble, Frame& frame, bool more);
  void notify(serde::Kind kind, std::uint64_t id, std::uint64_t function = 0);
  void shut(const std::string& reason) noexcept;

  bool fits_credit_and_backlog(std::int64_t held, std::uint64_t more) const noexcept;
  bool has_room_for(const Call& call) const noexcept;
  bool leaves_backlog(Call& call, core::Time deadline) noexcept;
  detail::Ref<detail::Pending> on_backlog_change();
  bool may_go_now(const Call& call) const noexcept;
  bool may_put_off() const noexcept;
  void submit(Call& call, bool more = false);
  void dispatch(Call& call, Duration remaining, bool more = false);
  void drain_backlog();
  void capture_unsent(Call& call);
  void cancel_unsent(Call& call);
  void on_request_written(Call& call);
  void on_reply(const serde::Preamble& preamble, Frame& frame);
  void on_one_way_failure(const serde::Preamble& preamble, const Frame& frame);
  bool is_idle();
  detail::Ref<Call> take_call(std::uint64_t id) noexcept { return detail::Ref<Call>::adopt(calls_.take(id)); }
  bool withdraw(Call& call);
  void time_out(Call& call);
  void finish(detail::Ref<Call> call) noexcept;
  template <class ErrorType>
  void fail(detail::Ref<Call> call, const std::string& what, bool may_have_run = false);
  void fail_as_lost(detail::Ref<Call> call, const std::string& reason);
  void count_failed_sends(std::uint64_t count, std::string warning);
  void fail_backlog(const std::string& reason);
  void fail_all(const std::string& reason);

  void on_request(const serde::Preamble& preamble, Frame& frame);
  void on_withdrawal(const serde::Preamble& preamble);
  void wait_for_reader() noexcept;
  void on_receipt(std::uint64_t total);
  static std::optional<Failure> overload(std::uint64_t bytes);
  void release_parked();
  void return_credit();
  bool pause(Request& request) noexcept;
  void resume_paused() noexcept;

  void on_leaving();

  // Cold, so that the calls which are not traced do not pay for their stack frames.
  [[gnu::cold]] bool traced_send(const serde::Preamble& preamble, Frame& frame, bool more);
  [[gnu::cold]] Activity traced_pump();
  [[gnu::cold]] void trace_reply(const Call& call) const noexcept;
  [[gnu::cold]] void trace_start(const Call& call) const;
  void start_timing(Timing& timing, FunctionCounters& account, Counters& counters) const noexcept;
  void count_call(Call& call);
  void count_end(Call& call, bool has_failed);
  void count_reply(const Call& call) noexcept;
  void count_request(Answer& answer, const Function* function, const serde::Preamble& preamble,
                     std::size_t buffers);
  static void count_answer(Answer& answer, const serde::Preamble& preamble, std::size_t buffers);
  static void count_one_way_end(const Answer& answer);

  // link_references.cpp
  void hold_until_acknowledged(serde::Kind acknowledgement, std::uint64_t id, const MessageReferences& refs);
  detail::Ref<MessageReferences> unload(serde::Kind acknowledgement, const serde::Preamble& preamble,
                                        const Frame& frame);
  void hand_over_unacknowledged();

  const std::shared_ptr<Engine> engine_;
  const std::string peer_;
  const int peer_rank_;
  const std::uint64_t peer_incarnation_;
  const Control control_;
  core::Tracer* const tracer_;

  YieldingMutex mutex_;
  std::optional<PolledConnection> connection_;
  // Written once, before any request arrives.
  Intake peer_intake_;
  // Written once. Release and acquire: the flag publishes it.
  Connection::Allocator send_allocator_;
  std::atomic<bool> has_send_allocator_{false};
  std::uint64_t own_tag_ = 0;
  std::uint64_t peer_tag_ = 0;
  std::string close_reason_;
  // Threads that poll the connection: the leader, and those that wait for a result.
  int watchers_ = 0;
  Streak streak_;
  // Whether one of the watchers stands for a caller that is between two waits.
  bool lingers_ = false;
  bool expects_reminder_ = false;
  // Since the last reminder.
  bool has_waited_ = false;
  WriteBatch batch_;
  struct {
    PeerStats::Direction sent, received;
    std::uint64_t failed_sends = 0;
  } stats_;
  StatsByFunction counters_;
  std::uint64_t write_steps_ = 0;
  std::vector<Frame> written_;
  std::unique_ptr<AfterUnlock> after_unlock_;
  Call* finished_ = nullptr;

  // Written under the lock, and read without it as hints.
  std::atomic<bool> closed_{false};
  std::atomic<bool> has_paused_{false};
  std::atomic<int> waiters_{0};
  std::atomic<std::uint64_t> last_bytes_sent_{0};

  // Whether anything has come since the last beat. A new link gets the benefit of the doubt.
  bool heard_ = true;
  Duration silence_{};
  bool peer_is_leaving_ = false;
  bool peer_is_drained_ = false;

  std::uint64_t controls_sent_ = 0;
  std::uint64_t controls_received_ = 0;
  std::map<std::uint64_t, std::string> early_controls_;

  // The references that were sent, by the message that will say that the peer holds them.
  std::map<std::pair<serde::Kind, std::uint64_t>, std::vector<Value>> unacknowledged_;

  CreditAccount account_;
  ReplyReceipts receipts_;
  // Holds a reference to each.
  IdTable<Call> calls_;
  std::uint64_t last_id_ = 0;
  std::deque<detail::Ref<Call>> backlog_;
  std::uint64_t backlog_bytes_ = 0;
  // If so, the connection is unlikely to take the next one at once.
  bool was_last_call_held_ = false;
  // Needs no lock.
  std::atomic<std::int64_t> retained_bytes_{0};
  // Becomes ready when the backlog shrinks.
  detail::Ref<detail::Pending> room_;
  std::uint64_t one_ways_sent_ = 0;
  std::uint64_t one_ways_confirmed_ = 0;
  // For the log line when one of them fails.
  std::unordered_map<std::uint64_t, std::string> one_way_names_;

  CreditReturn credit_;
  ReplyWindow replies_;
  TaskQueue paused_;
  ArrivalOrder arrivals_;
  IdTable<Answer> unanswered_;
  // Calls of serial functions that overtook an earlier request.
  std::map<std::uint64_t, std::unique_ptr<Request>> parked_;
  // Answers that the connection holds, by ticket. A request's ticket is its id; these have the top bit set.
  struct HeldAnswer {
    detail::Ref<detail::Pending> written;
    bool is_on_device = false;
  };
  std::unordered_map<std::uint64_t, HeldAnswer> answers_held_;
  // Becomes ready when the peer has read more replies.
  detail::Ref<detail::Pending> receipt_;
  std::atomic<bool> has_stalled_reader_{false};
  std::atomic<std::int64_t> parked_bytes_{0};
  std::uint64_t last_answer_ticket_ = std::uint64_t{1} << 63;
  std::uint64_t one_ways_finished_ = 0;
  std::uint64_t one_ways_reported_ = 0;
};

}  // namespace tensorcall::rpc
