// The caller's half of a link: the backlog, the calls in flight and their deadlines.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>

#include <tensorcall/stats.h>

#include "rpc/client/backlog.h"
#include "rpc/client/call.h"
#include "rpc/client/one_way_sends.h"
#include "rpc/client/write_joining.h"
#include "rpc/flow/reply_window.h"
#include "rpc/flow/request_credit.h"
#include "rpc/link/id_table.h"
#include "rpc/waits/call_statuses.h"

namespace tensorcall::rpc {

class OutgoingCalls {
 public:
  explicit OutgoingCalls(Link& link) noexcept : link_(link) {}

  // Any thread may call these. Each call is encoded already.

  // Returns when the call is ready, or on a core::Interruption.
  void call(Call& call) noexcept;
  void call_async(Call& call) noexcept;
  // Returns when the caller's memory is no longer needed. Waits for room in the backlog for `timeout`.
  void send(Call& call, Duration timeout) noexcept;
  // Whether `call_async` would find room in the backlog just now.
  bool would_accept(const Call& call) noexcept;
  // Calls that may be retried keep their requests until they end, also while they are in no backlog. They may
  // have as much as the credit and the backlog hold together.
  bool has_room_to_retain(const Call& call) const noexcept;
  void count_retained(std::int64_t bytes) noexcept {
    retained_bytes_.fetch_add(bytes, std::memory_order_relaxed);
  }
  void refuse_to_retain(Call& call) noexcept;
  // Returns false if the call has ended already.
  bool cancel(Call& call) noexcept;
  // Fails the calls whose deadline has passed, and asks about those whose deadline is near. Returns
  // when there is more to do.
  core::Time expire(core::Time now) noexcept;
  // If every call has ended, and its request has been dealt with by the peer: how many there have been.
  std::optional<std::uint64_t> activity_if_idle() noexcept;
  // Those whose caller still waits.
  std::size_t awaited_calls() noexcept;
  // Whether a one-way call may not have reached the peer yet.
  bool has_unconfirmed_sends() noexcept;

  // These need the link's lock.

  OneWaySends& one_ways() noexcept { return one_ways_; }
  WriteJoining& joining() noexcept { return joining_; }
  // Becomes ready when the backlog shrinks, or the connection opens or closes.
  detail::Ref<detail::Pending> next_change() { return backlog_.next_change(); }
  CallStatuses& statuses() noexcept { return statuses_; }
  // Null unless it is in flight.
  const Call* find(std::uint64_t id) noexcept { return calls_.find(id); }
  // In flight, and in the backlog.
  std::vector<Call*> list() const;
  void on_open(std::uint64_t credit_bytes);
  void on_written(std::uint64_t ticket);
  [[gnu::noinline]] void on_item(const serde::Preamble& preamble, Frame& frame);
  void on_reply(const serde::Preamble& preamble, Frame& frame);
  void on_credit(std::uint64_t total) {
    if (account_.on_returned(total) && has_backlog()) drain_backlog();
  }
  void on_order(std::uint64_t function, CallOrder order);
  void on_overdraft(std::uint64_t queue, std::uint64_t last_seen);
  void on_close(const std::string& reason);
  void fail_backlog(const std::string& reason);
  bool expects_replies() const noexcept { return !calls_.empty(); }
  bool has_backlog() const noexcept { return !backlog_.empty(); }
  // If only credit is missing, this asks for it.
  bool is_idle();
  void maintain();
  void add_to(PeerStats& stats, StatsByFunction& by_function) const;

 private:
  bool has_room_for(const Call& call) const noexcept;
  bool leaves_backlog(Call& call, core::Time deadline) noexcept;
  bool fails_peers_limits(Call& call);
  bool may_join_writes() const noexcept;
  bool may_go_now(const Call& call) const noexcept;
  void submit(Call& call, bool more = false);
  void dispatch(Call& call, Duration remaining, bool more = false);
  void dispatch_from_backlog(Call& call, core::Time now);
  [[gnu::noinline]] void drain_backlog();
  void on_request_written(Call& call);
  bool detach_some(const Call& call);
  [[gnu::cold]] void end_once_detached(Call& call);
  detail::Ref<Call> take_call(std::uint64_t id) noexcept { return detail::Ref<Call>::adopt(calls_.take(id)); }
  bool withdraw(Call& call);
  void time_out(Call& call);
  void finish(detail::Ref<Call> call) noexcept;
  template <class ErrorType>
  [[gnu::cold]] void fail(detail::Ref<Call> call, const std::string& what, bool may_have_run = false);
  [[gnu::cold]] void fail_as_lost(detail::Ref<Call> call, const std::string& reason);

  Link& link_;
  CreditAccount account_;
  ReplyReceipts receipts_;
  // Holds a reference to each.
  IdTable<Call> calls_;
  std::uint64_t last_id_ = 0;

  Backlog backlog_{link_};
  OneWaySends one_ways_{link_};
  WriteJoining joining_;
  CallStatuses statuses_{link_};
  // Needs no lock.
  std::atomic<std::int64_t> retained_bytes_{0};
  // If so, the connection is unlikely to take the next one at once.
  bool was_last_call_held_ = false;
};

}  // namespace tensorcall::rpc
