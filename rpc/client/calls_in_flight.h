// The calls that a link has given to its connection, until a reply, a deadline or a cancellation ends them.
// Calls need the link's lock.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "rpc/client/call.h"
#include "rpc/flow/reply_window.h"
#include "rpc/link/id_table.h"
#include "rpc/waits/call_statuses.h"

namespace tensorcall::rpc {

class CallsInFlight {
 public:
  explicit CallsInFlight(Link& link) noexcept : link_(link) {}

  bool empty() const noexcept { return calls_.empty(); }
  std::size_t size() const noexcept { return calls_.size(); }
  // Null if there is none.
  const Call* find(std::uint64_t id) noexcept { return calls_.find(id); }
  std::vector<Call*> list() const { return calls_.list(); }
  CallStatuses& statuses() noexcept { return statuses_; }

  // For a call that has its id, before its request is sent.
  void add(Call& call) {
    calls_.insert(call);
    call.retain();
  }
  // Returns false, and leaves the call, if its request must be detached first.
  bool cancel(Call& call);
  // Fails the calls whose deadline has passed, and asks about those whose deadline is near. Returns when
  // there is more to do.
  core::Time expire(core::Time now);
  void maintain();

  void on_open(std::uint64_t credit_bytes) noexcept {
    credit_bytes_ = credit_bytes;
    receipts_ = ReplyReceipts(credit_bytes);
  }
  void on_written(std::uint64_t ticket);
  void on_request_written(Call& call);
  void on_reply(const serde::Preamble& preamble, Frame& frame);
  [[gnu::noinline]] void on_item(const serde::Preamble& preamble, Frame& frame);
  void on_close(const std::string& reason);

 private:
  detail::Ref<Call> take(std::uint64_t id) noexcept { return detail::Ref<Call>::adopt(calls_.take(id)); }
  bool withdraw(Call& call);
  bool detach_some(const Call& call);
  [[gnu::cold]] void end_once_detached(Call& call);
  [[gnu::cold]] void time_out(Call& call);

  Link& link_;
  // Holds a reference to each.
  IdTable<Call> calls_;
  std::uint64_t credit_bytes_ = 0;
  ReplyReceipts receipts_;
  CallStatuses statuses_{link_};
};

}  // namespace tensorcall::rpc
