#include "agents/membership/roster_log.h"

#include "agents/membership/event_queue.h"

namespace tensorcall::agents {

void RosterLog::restart(std::int64_t coordinator, std::int64_t version) {
  coordinator_ = coordinator;
  first_version_ = version_ = version;
  version_of_rank_.clear();
  ranks_by_version_.clear();
  encoded_.clear();
}

void RosterLog::record(std::int64_t version, const std::set<int>& ranks) {
  version_ = version;
  for (const int rank : ranks) {
    ranks_by_version_.erase({std::exchange(version_of_rank_[rank], version), rank});
    ranks_by_version_.emplace(version, rank);
  }
  encoded_.clear();
}

const std::string& RosterLog::encode_since(std::int64_t version) {
  if (std::exchange(encoded_as_of_, roster_.version()) != roster_.version()) encoded_.clear();
  const std::int64_t since = version < first_version_ ? 0 : version;
  std::string& bytes = encoded_[since];
  if (!bytes.empty()) return bytes;
  std::set<int> ranks;
  if (since == 0) {
    for (const auto& [rank, info] : roster_.all()) ranks.insert(ranks.end(), rank);
  } else {
    for (auto each = ranks_by_version_.rbegin(); each != ranks_by_version_.rend() && each->first > since;
         ++each)
      ranks.insert(each->second);
  }
  return bytes = encode(ranks, since, since == 0);
}

std::string RosterLog::encode(const std::set<int>& ranks, std::int64_t since, bool is_whole) const {
  wire::Roster message;
  message.is_whole = is_whole;
  for (const int rank : ranks) message.members.push_back(to_wire(*roster_.at(rank)));
  message.__isset.position = coordinator_ != 0;
  message.position.coordinator = coordinator_;
  message.position.since = since;
  message.position.version = version_;
  return encode_control(control(&wire::Control::__set_roster, message));
}

}  // namespace tensorcall::agents
