// Lets a timeout say what its call was waiting for. The caller asks shortly before the deadline, and keeps
// what the peer has said by then. So nothing waits for an answer, and a frozen peer delays no timeout. Calls
// need the link's lock.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>

#include "core/os/clock.h"
#include "rpc/link/id_table.h"

namespace tensorcall::rpc {

struct Call;
class Link;

class CallStatuses {
 public:
  // How many nested calls deep a question is passed on.
  static constexpr std::uint64_t kMostHops = 8;
  // For how long a question and its answers count.
  static constexpr Duration kLife = std::chrono::seconds(1);
  static constexpr std::size_t kMostBytes = 2000;

  // When to ask about a call. That is its deadline, and so never, if the answer could hardly come in time.
  static core::Time time_to_ask(core::Time deadline, Duration timeout) noexcept {
    if (deadline == core::kNever || timeout < kShortestTimeout) return deadline;
    return deadline - std::min(timeout / 4, kLife / 2);
  }

  explicit CallStatuses(Link& link) noexcept : link_(link) {}

  // Does nothing if it has asked at `since` or later.
  void ask(std::uint64_t id, std::uint64_t hops, core::Time since);
  void on_status(std::uint64_t id, std::string_view text);
  // Such as "had been running for 9 s". It is empty unless the peer has said that lately.
  std::string of(std::uint64_t id) const;
  void forget_ended(IdTable<Call>& open);

 private:
  static constexpr Duration kShortestTimeout = std::chrono::milliseconds(40);
  // A flood of timeouts must not become a flood of questions.
  static constexpr std::size_t kMostAsked = 64;

  struct Status {
    core::Time asked_at;
    core::Time told_at;
    std::string text;
  };

  Link& link_;
  std::map<std::uint64_t, Status> by_id_;
};

}  // namespace tensorcall::rpc
