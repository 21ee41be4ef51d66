// Makes the messages that bring another member's roster up to date. In an elastic group the coordinator
// numbers its updates, and this remembers which one last changed each rank. For the membership's thread.
#pragma once

#include <map>
#include <set>
#include <string>
#include <utility>

#include "agents/peers/roster.h"
#include "serde/control_types.h"

namespace tensorcall::agents {

class RosterLog {
 public:
  explicit RosterLog(const Roster& roster) noexcept : roster_(roster) {}

  // The incarnation that numbers the updates. While it is 0, messages have no position.
  std::int64_t coordinator() const noexcept { return coordinator_; }
  std::int64_t version() const noexcept { return version_; }

  // The roster is now as of that version, and how it came to be so is unknown.
  void restart(std::int64_t coordinator, std::int64_t version);
  void record(std::int64_t version, const std::set<int>& ranks);

  // For one that has that version, or 0 for none. It is the whole roster if the log does not reach back so
  // far. The result lasts until the next call.
  const std::string& encode_since(std::int64_t version);
  // For one whose roster differs from this in those ranks at most.
  std::string encode_entries(const std::set<int>& ranks) const { return encode(ranks, 0, false); }

 private:
  std::string encode(const std::set<int>& ranks, std::int64_t since, bool is_whole) const;

  const Roster& roster_;
  std::int64_t coordinator_ = 0;
  std::int64_t first_version_ = 0;
  std::int64_t version_ = 0;
  std::map<int, std::int64_t> version_of_rank_;
  std::set<std::pair<std::int64_t, int>> ranks_by_version_;
  // Many members need the same message.
  std::map<std::int64_t, std::string> encoded_;
  std::uint64_t encoded_as_of_ = 0;
};

}  // namespace tensorcall::agents
