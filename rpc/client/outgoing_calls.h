// The caller's half of a link: it sends each call as credit allows, and keeps the others in the backlog.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>

#include <tensorcall/stats.h>

#include "rpc/client/backlog.h"
#include "rpc/client/call.h"
#include "rpc/client/calls_in_flight.h"
#include "rpc/client/one_way_sends.h"
#include "rpc/client/write_joining.h"
#include "rpc/flow/request_credit.h"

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
  // Fails the calls whose deadline has passed, and asks about those whose deadline is near.
  struct Remaining {
    core::Time next_check = core::kNever;
    std::int64_t calls = 0;
  };
  Remaining expire(core::Time now) noexcept;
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
  CallsInFlight& in_flight() noexcept { return in_flight_; }
  // In flight, and in the backlog.
  std::vector<Call*> list() const;
  void on_open(std::uint64_t credit_bytes);
  void on_reply(const serde::Preamble& preamble, Frame& frame) {
    joining_.on_reply();
    in_flight_.on_reply(preamble, frame);
  }
  void on_credit(std::uint64_t total) {
    if (account_.on_returned(total) && has_backlog()) drain_backlog();
  }
  void on_order(std::uint64_t function, CallOrder order);
  void on_overdraft(std::uint64_t queue, std::uint64_t last_seen);
  void on_close(const std::string& reason);
  void fail_backlog(const std::string& reason);
  bool has_backlog() const noexcept { return !backlog_.empty(); }
  // If only credit is missing, this asks for it.
  bool is_idle();
  void maintain() {
    in_flight_.maintain();
    backlog_.trim();
  }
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

  Link& link_;
  CreditAccount account_;
  CallsInFlight in_flight_{link_};
  std::uint64_t last_id_ = 0;

  Backlog backlog_{link_};
  OneWaySends one_ways_{link_};
  WriteJoining joining_;
  // Needs no lock.
  std::atomic<std::int64_t> retained_bytes_{0};
  // If so, the connection is unlikely to take the next one at once.
  bool was_last_call_held_ = false;
};

}  // namespace tensorcall::rpc
