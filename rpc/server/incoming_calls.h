// The callee's half of a link: requests in, and answers and credit out.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <unordered_map>
#include <vector>

#include "rpc/flow/overdrafts.h"
#include "rpc/flow/reply_window.h"
#include "rpc/flow/request_credit.h"
#include "rpc/link/id_table.h"
#include "rpc/server/ordered_requests.h"
#include "rpc/server/relayed_requests.h"

namespace tensorcall::rpc {

class IncomingCalls {
 public:
  IncomingCalls(Link& link, std::uint64_t credit_bytes);

  // Any thread may call these.

  // Sends a reply or a failure, and returns when its memory may change. The references may be null.
  void answer(Answer& call, serde::Preamble& preamble, Frame& frame, std::uint64_t credit,
              const MessageReferences* refs) noexcept;
  // Runs tasks that answer for threads which must not wait, so that a slow peer takes one worker.
  void answer_in_background(std::unique_ptr<Task> task) noexcept;
  // Null unless a reply of that size must be dropped, since the peer has stopped reading and has as much
  // unread as the credit and the backlog hold together.
  std::optional<Failure> refusal_to_send(std::uint64_t bytes) const {
    return has_stalled_reader_.load(std::memory_order_relaxed) ? overload(bytes) : std::nullopt;
  }
  // Replies that are made ahead of their sending may have as much again. These take no lock.
  std::optional<Failure> park(std::uint64_t bytes);
  void unpark(std::int64_t bytes) noexcept { parked_bytes_.fetch_sub(bytes, std::memory_order_relaxed); }
  [[gnu::noinline]] void free_credit(Answer& call, std::uint64_t credit) noexcept;
  // As its handler returns. If the call stays listed, `unlist` must follow before it is destroyed.
  [[gnu::noinline]] void end_one_way(Answer& call, std::uint64_t credit, bool stays_listed) noexcept;
  [[gnu::noinline]] void unlist(Answer& one_way) noexcept;
  // For a request that is about to wait for a coroutine.
  [[gnu::noinline]] void set_aside(Answer& call) noexcept;
  // Schedules it again once its subject has a value, or it is cancelled.
  [[gnu::noinline]] void await_subject(std::unique_ptr<Request> request) noexcept;
  void leave_unanswered(std::uint64_t id) noexcept;
  bool has_slow_reader() const noexcept { return has_paused_.load(std::memory_order_relaxed); }
  // Moves from the request and returns false if it must wait until the peer has read earlier replies.
  bool starts(Request& request) noexcept {
    return (request.answer().position == nullptr && !has_slow_reader()) || start_or_pause(request);
  }
  // For a batched request, which keeps its place until it has joined a batch.
  void leave_lines(Request& request) noexcept;
  // Those whose caller still waits.
  std::size_t awaited_calls() noexcept;
  RelayedRequests& relayed() noexcept { return relayed_; }

  // These need the link's lock.

  int open_streams = 0;

  CreditReturn& credit() noexcept { return credit_; }
  std::uint64_t next_ticket() noexcept { return ++last_ticket_; }
  // Those that are not answered, and the one-way calls that have not ended.
  std::vector<Answer*> list() const;
  bool lacks_subject(std::uint64_t id) const noexcept { return ordered_.lacks_subject(id); }
  void on_demand(std::uint64_t id, std::uint64_t taken);
  void on_request(const serde::Preamble& preamble, Frame& frame);
  void on_withdrawal(std::uint64_t id, std::uint64_t credit);
  void on_cancellation(std::uint64_t id);
  void on_credit_wanted(std::uint64_t total);
  void on_overdraft_wanted(std::uint64_t queue, std::uint64_t last_id);
  void on_order_wanted(std::uint64_t id);
  void on_receipt(std::uint64_t total);
  void on_written(std::uint64_t ticket);
  void on_close();
  void maintain();
  void add_to(StatsByFunction& by_function) const;

 private:
  // One that the connection holds.
  struct HeldAnswer {
    detail::Ref<detail::Pending> written;
    bool is_on_device = false;
  };

  static std::optional<Failure> overload(std::uint64_t bytes);
  [[gnu::noinline]] detail::Ref<detail::Pending> hold(std::uint64_t ticket, bool is_on_device);
  // `written` is null unless the reply is held. `borrowed` is its ticket if it borrows memory, and else 0.
  [[gnu::noinline]] void wait_for_peer(detail::Pending* written, std::uint64_t borrowed,
                                       bool is_far_ahead) noexcept;
  void wait_for_reader() noexcept;
  void take_back(Answer& call, std::uint64_t credit) noexcept;
  void tell_what_is_due();
  [[gnu::cold]] void grant_overdrafts();
  [[gnu::noinline]] void return_credit();
  [[gnu::noinline]] bool start_or_pause(Request& request) noexcept;
  void note_pauses() noexcept;
  void resume_paused() noexcept;

  Link& link_;
  OrderedRequests ordered_;
  IdTable<Answer> unanswered_;
  Answer* first_one_way_ = nullptr;

  CreditReturn credit_;
  Overdrafts overdrafts_;
  std::uint64_t one_ways_finished_ = 0;
  std::uint64_t one_ways_reported_ = 0;

  ReplyWindow replies_;
  TaskQueue paused_;
  // Becomes ready when the peer has read more replies.
  detail::Ref<detail::Pending> receipt_;
  // By ticket. A request's ticket is its id, and these have the top bit set.
  std::unordered_map<std::uint64_t, HeldAnswer> held_;
  std::uint64_t last_ticket_ = std::uint64_t{1} << 63;

  // These need no lock. The first three are written under it.
  std::atomic<bool> has_paused_{false};
  std::atomic<bool> has_stalled_reader_{false};
  // One reply has waited for the connection in vain, so the next ones need not.
  std::atomic<bool> is_write_stalled_{false};
  std::atomic<std::int64_t> parked_bytes_{0};
  Strand background_{&Scheduler::post_urgent};

  RelayedRequests relayed_{link_};
};

}  // namespace tensorcall::rpc
