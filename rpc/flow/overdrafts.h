// The callee's end of overdrafts. Requests that wait for a turn, a reference or a coroutine keep their
// credit, and may be waiting for a call that has none. So a function that holds no credit may always have one
// call. That adds at most one request for each function to what a peer can have here. Not thread-safe.
#pragma once

#include <cassert>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "rpc/server/arrival_order.h"
#include "rpc/server/registry.h"

namespace tensorcall::rpc {

class Overdrafts {
 public:
  // That of one request.
  enum class Standing : std::uint8_t { in_line, set_aside, freed };

  // If a sender's requests must all start in order, one may be passed over only where it would be anyway:
  // behind calls that wait for a turn, a reference or a coroutine.
  explicit Overdrafts(bool keeps_order) noexcept : keeps_order_(keeps_order) {}

  // In all of these, a function is null if it is not served.
  void on_charged(const Function* function) {
    if (index_of(function) >= holders_.size()) holders_.resize(index_of(function) + 1);
    ++holders_[index_of(function)];
    ++in_line_;
  }
  // A request that holds credit no longer keeps later ones from starting.
  void set_aside(Standing& standing) noexcept {
    if (standing != Standing::in_line) return;
    standing = Standing::set_aside;
    --in_line_;
    ++set_aside_;
  }
  void on_freed(const Function* function, Standing& standing) noexcept {
    assert(standing != Standing::freed && holders_[index_of(function)] != 0);
    --holders_[index_of(function)];
    --(std::exchange(standing, Standing::freed) == Standing::set_aside ? set_aside_ : in_line_);
  }
  // The caller asked after it had sent the request `last_id`.
  void on_wanted(const Function* function, std::uint64_t function_id, std::uint64_t last_id) {
    wanted_.push_back({function, function_id, last_id});
  }

  // Calls `grant(function_id, last_id)` for each that is due.
  template <class Grant>
  void grant_due(const ArrivalOrder& arrivals, Grant grant) {
    if (wanted_.empty() || (keeps_order_ && (set_aside_ == 0 || in_line_ != 0))) return;
    const std::uint64_t complete = arrivals.last_complete();
    std::erase_if(wanted_, [&](const Wanted& each) {
      const std::size_t index = index_of(each.function);
      if (each.last_id > complete || (index < holders_.size() && holders_[index] != 0)) return false;
      grant(each.function_id, complete);
      return true;
    });
  }

 private:
  struct Wanted {
    const Function* function;
    std::uint64_t function_id;
    std::uint64_t last_id;
  };

  static std::size_t index_of(const Function* function) noexcept {
    return function != nullptr ? function->index : 0;
  }

  const bool keeps_order_;
  // Requests that hold credit, by their function's index.
  std::vector<std::uint32_t> holders_;
  std::size_t in_line_ = 0;
  std::size_t set_aside_ = 0;
  std::vector<Wanted> wanted_;
};

}  // namespace tensorcall::rpc
