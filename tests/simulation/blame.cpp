#include "tests/simulation/blame.h"

#include <algorithm>
#include <cctype>
#include <string_view>

#include <fmt/core.h>

namespace tensorcall::simulation {
namespace {

// A rank that comes this long before a deadline is on time, even if every harmless silence delays its frames.
constexpr Duration kTimeToArrive = 500ms;

// The ranks in the list that follows the first `words`, such as "1, 3".
Ranks ranks_after(std::string_view message, std::string_view words) {
  static_assert(kMostRanks <= 10);
  Ranks ranks = 0;
  const std::size_t found = message.find(words);
  if (found == std::string_view::npos) return 0;
  for (message.remove_prefix(found + words.size()); !message.empty() && std::isdigit(message[0]) != 0;
       message.remove_prefix(3)) {
    ranks |= only(message[0] - '0');
    if (message.substr(1, 2) != ", ") break;
  }
  return ranks;
}

struct Accusation {
  Ranks blamed = 0;
  // Others than the rank that throws, whose view of the group the message may give.
  Ranks witnesses = 0;
};

Accusation read_accusation(std::string_view message) {
  // Any member may have been the coordinator that evicted it.
  if (message.ends_with("has left the group"))
    return {ranks_after(message, "failed: rank ") | ranks_after(message, "' on rank "), kAllRanks};
  if (const Ranks missing = ranks_after(message, "without rank ") | ranks_after(message, "without ranks "))
    return {missing, ranks_after(message, "came after rank ")};
  if (const Ranks silent = ranks_after(message, "the answer of rank ")) return {silent};
  const std::size_t callee = message.find("' on ");
  return {callee == std::string_view::npos ? 0 : ranks_after(message.substr(callee), "rank ")};
}

}  // namespace

void check_blame(const History& history, int number, const std::vector<Attendance>& ranks,
                 std::optional<int> root) {
  using enum Attendance::Failure;
  Time first_arrival = kNever;
  for (const Attendance& each : ranks) first_arrival = std::min(first_arrival, each.span.begin);
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    const Attendance& own = ranks[rank];
    if (own.failure == none || own.failure == after_restart) continue;
    const auto fail = [&](const std::string& why) {
      kernel::fail(fmt::format("wrong blame: collective {} of rank {} ends with '{}', but {}", number, rank,
                               own.message, why));
    };
    auto [blamed, witnesses] = read_accusation(own.message);
    if (blamed == 0) fail("that names no rank");
    // The error began on one of the ranks that have it or that died in the collective, or on the root.
    Time deadline = kNever;
    for (int other = 0; other < std::ssize(ranks); ++other) {
      const Span span = ranks[other].span;
      if (other == root) witnesses |= only(other);
      if (span.begin == kNever || (span.end != kNever && ranks[other].message != own.message)) continue;
      witnesses |= only(other);
      deadline = std::min(deadline, span.begin + kCollectiveTimeout);
    }
    if (own.failure == timeout && own.span.end < first_arrival + kCollectiveTimeout)
      fail("no rank's timeout has passed");
    for (int other = 0; other < kMostRanks; ++other) {
      if ((blamed & only(other)) == 0) continue;
      if (other >= std::ssize(ranks)) fail(fmt::format("rank {} takes no part", other));
      const bool was_late = own.failure == timeout && ranks[other].span.begin > deadline - kTimeToArrive;
      // One that knew of a lost rank failed at once, and took no part.
      const bool has_dropped_out =
          own.failure == timeout && ranks[other].failure == peer_lost && ranks[other].span.end < deadline;
      if (!was_late && !has_dropped_out &&
          !history.was_unreachable(other, witnesses, {first_arrival, own.span.end}))
        fail(fmt::format("rank {} was alive, within reach and on time", other));
    }
  }
}

}  // namespace tensorcall::simulation
