// Has all members of a series forget its count together, so that a program may use any number of sets of
// ranks. It is a two-phase commit, which the lowest rank of the series coordinates: each member freezes the
// series if it is idle and has the same count, and forgets the count if all have. A step whose call fails is
// repeated until its member answers or has gone for good. Thread-safe.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "agents/collectives/series_table.h"
#include "agents/peers/peer_links.h"

namespace tensorcall::agents {

class SeriesRetirer {
 public:
  // It serves functions, so the engine must stop before this is destroyed.
  SeriesRetirer(rpc::Engine& engine, const Roster& roster, SeriesTable& table);

  // About once a second. Begins to retire those series, and repeats the steps that have failed.
  void step(const std::shared_ptr<PeerLinks>& peers, std::vector<SeriesTable::Retirable> retirable);

 private:
  using Participant = SeriesTable::Participant;

  struct Retirement {
    SeriesTable::Retirable subject;
    bool is_decided = false;
    bool all_agree = true;
    // Of the current phase.
    std::vector<Participant> unsent = subject.others;
    std::size_t unanswered = subject.others.size();
  };

  void send(const std::shared_ptr<PeerLinks>& peers, std::uint64_t token);
  // There is no answer if the call has failed.
  void on_answer(const std::shared_ptr<PeerLinks>& peers, std::uint64_t token, const Participant& member,
                 std::optional<bool> agrees);

  rpc::Engine& engine_;
  const Roster& roster_;
  SeriesTable& table_;
  std::mutex mutex_;
  // By token.
  std::map<std::uint64_t, Retirement> retirements_;
  std::uint64_t last_token_ = 0;
};

}  // namespace tensorcall::agents
