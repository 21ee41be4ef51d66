// The callee's end of overdrafts. Requests that wait for a turn, a reference or a coroutine keep their
// credit, and may be waiting for a call that has none. So a function that holds no credit may always have one
// call. That adds at most two requests for each function (see `queue_of`), and one for each method of each
// actor, to what a peer can have here. Not thread-safe.
#pragma once

#include <cassert>
#include <cstddef>
#include <cstdint>
#include <unordered_map>
#include <utility>
#include <vector>

#include "rpc/server/arrival_order.h"
#include "rpc/server/registry.h"

namespace tensorcall::rpc {

class Overdrafts {
 public:
  // That of one request.
  enum class CreditState : std::uint8_t { in_line, set_aside, freed };

  // If a sender's requests must all start in order, one may be passed over only where it would be anyway:
  // behind calls that wait for a turn, a reference or a coroutine.
  explicit Overdrafts(bool keeps_order) noexcept : keeps_order_(keeps_order) {}

  // In all of these, a function is null if it is not served, and a queue is from `queue_of`.
  void on_charged(const Function* function, std::uint64_t queue) {
    if (is_whole(function, queue) && function->index >= holders_.size()) holders_.resize(function->index + 1);
    ++(is_whole(function, queue) ? holders_[function->index] : other_holders_[queue]);
    ++in_line_;
  }
  // A request that holds credit no longer keeps later ones from starting.
  void set_aside(CreditState& state) noexcept {
    if (state != CreditState::in_line) return;
    state = CreditState::set_aside;
    --in_line_;
    ++set_aside_;
  }
  void on_freed(const Function* function, std::uint64_t queue, CreditState& state) noexcept {
    assert(state != CreditState::freed && holds_credit(function, queue));
    if (is_whole(function, queue)) {
      --holders_[function->index];
    } else if (const auto found = other_holders_.find(queue); --found->second == 0) {
      other_holders_.erase(found);
    }
    --(std::exchange(state, CreditState::freed) == CreditState::set_aside ? set_aside_ : in_line_);
  }
  // The caller asked after it had sent the request `last_id`.
  void on_wanted(const Function* function, std::uint64_t queue, std::uint64_t last_id) {
    wanted_.push_back({function, queue, last_id});
  }

  bool are_wanted() const noexcept { return !wanted_.empty(); }
  // Calls `grant(queue, last_id)` for each that is due.
  template <class Grant>
  void grant_due(const ArrivalOrder& arrivals, Grant grant) {
    if (keeps_order_ && (set_aside_ == 0 || in_line_ != 0)) return;
    const std::uint64_t complete = arrivals.last_complete();
    std::erase_if(wanted_, [&](const Wanted& each) {
      if (each.last_id > complete || holds_credit(each.function, each.queue)) return false;
      grant(each.queue, complete);
      return true;
    });
  }

 private:
  struct Wanted {
    const Function* function;
    std::uint64_t queue;
    std::uint64_t last_id;
  };

  static bool is_whole(const Function* function, std::uint64_t queue) noexcept {
    return function != nullptr && function->id == queue;
  }
  bool holds_credit(const Function* function, std::uint64_t queue) const noexcept {
    if (!is_whole(function, queue)) return other_holders_.contains(queue);
    return function->index < holders_.size() && holders_[function->index] != 0;
  }

  const bool keeps_order_;
  // Requests that hold credit, by their function's index or else by their queue.
  std::vector<std::uint32_t> holders_;
  std::unordered_map<std::uint64_t, std::uint32_t> other_holders_;
  std::size_t in_line_ = 0;
  std::size_t set_aside_ = 0;
  std::vector<Wanted> wanted_;
};

}  // namespace tensorcall::rpc
