// The calls that wait for a connection or for credit, and the rules by which one may overtake the others.
// Calls need the link's lock.
//
// They leave oldest first. But those that hold the credit may be waiting for a later one, so a nested
// blocking call needs none, and any other can get an overdraft. Neither may pass a call whose order matters,
// which only the callee can tell.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "rpc/client/call.h"
#include "rpc/flow/call_order.h"
#include "rpc/flow/request_credit.h"

namespace tensorcall::rpc {

class Backlog {
 public:
  explicit Backlog(Link& link) noexcept : link_(link) {}

  bool empty() const noexcept { return queues_.empty(); }
  std::uint64_t bytes() const noexcept { return bytes_; }
  bool has_any_like(const Call& call) const noexcept { return queues_.contains(call.queue()); }
  std::vector<Call*> list() const;

  void push(Call& call);
  detail::Ref<Call> take(Call& call);
  template <class Choose>
  std::vector<detail::Ref<Call>> take_if(Choose choose) {
    std::vector<detail::Ref<Call>> taken;
    for (Call* call : list()) {
      if (choose(*call)) taken.push_back(take(*call));
    }
    return taken;
  }

  // The call that may leave now. If there is none, this asks the callee for what would let one.
  Call* next(CreditAccount& account, std::uint64_t last_id);
  void on_dispatch(const Call& call) noexcept {
    if (overdrafts_wanted_.empty()) return;
    if (const auto asked = overdrafts_wanted_.find(call.queue()); asked != overdrafts_wanted_.end())
      asked->second = call.id;
  }
  void on_order(std::uint64_t function, CallOrder order) { orders_[function] = order; }
  // Returns the call that may leave on it, if any.
  Call* on_overdraft(std::uint64_t queue, std::uint64_t last_seen);
  void trim() noexcept;

  // Becomes ready at the next `announce_change`.
  detail::Ref<detail::Pending> next_change();
  void announce_change() noexcept {
    if (change_) std::exchange(change_, {})->finish();
  }

 private:
  void add_nested(Call& call);
  bool may_overtake(const Call& call);
  std::optional<CallOrder> order_of(const Call& call);

  Link& link_;
  // By `Call::queue`. None is empty.
  std::map<std::uint64_t, std::deque<detail::Ref<Call>>> queues_;
  // Those that are made through a reference, by its hash and their sequence number.
  std::map<std::pair<std::uint64_t, std::uint64_t>, const Call*> by_subject_;
  std::vector<Call*> nested_;
  std::uint64_t pushed_ = 0;
  std::uint64_t bytes_ = 0;
  detail::Ref<detail::Pending> change_;

  // By function. One is unset until the callee has answered.
  std::map<std::uint64_t, std::optional<CallOrder>> orders_;
  // The queues for which an answer is still to come, each with its last call since the question.
  std::map<std::uint64_t, std::uint64_t> overdrafts_wanted_;
};

}  // namespace tensorcall::rpc
