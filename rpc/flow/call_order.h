// Which of a sender's calls must start in the order in which they were made, as the callee tells the caller.
#pragma once

#include <cstdint>

namespace tensorcall::rpc {

// That of one function.
struct CallOrder {
  static constexpr CallOrder from_wire(std::uint64_t bits) noexcept { return {bits >> 1, (bits & 1) != 0}; }
  constexpr std::uint64_t to_wire() const noexcept { return turn << 1 | (is_by_object ? 1 : 0); }

  // Calls of the functions that have this number keep their order, unless it is 0.
  std::uint64_t turn = 0;
  // So do the calls through one reference, among all the functions that have this.
  bool is_by_object = false;
};

// Calls share a queue in the backlog, and an overdraft, if they are of one function and, through an actor's
// handle, for one object. Its other calls through references have a second queue, since they may wait for
// values that need a direct call. `subject` is the reference's hash, or 0.
constexpr std::uint64_t queue_of(std::uint64_t function, std::uint64_t subject, bool is_for_method) noexcept {
  return function ^ (is_for_method || subject == 0 ? subject : 1);
}

}  // namespace tensorcall::rpc
