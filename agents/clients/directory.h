// A client's copy of its group's roster. It asks one member about once a second, and the next if that one
// fails. Thread-safe. It must outlive its engine's threads.
#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "agents/monitoring/status_probes.h"
#include "agents/peers/peer_links.h"

namespace tensorcall::agents {

class Directory {
 public:
  Directory(std::shared_ptr<rpc::Engine> engine, Roster& roster);

  // Returns the report of the one group that fits the options. Throws JoinError.
  wire::Report find_group(const Options& options, Authenticator& authenticator, Transport& tcp);
  // Follows that. The dialler is for observing.
  void follow(const wire::Report& report, std::shared_ptr<PeerLinks> peers, Dialler dialler);

  // About once a second. It does not wait.
  void tick();
  // Waits a little for the roster as it is now.
  void refresh();

 private:
  void ask();
  bool take_answer(Duration timeout);
  void apply(const wire::Report& report);

  Roster& roster_;
  StatusProbes status_;
  std::string home_;

  std::mutex mutex_;
  std::shared_ptr<PeerLinks> peers_;
  std::optional<Dialler> dialler_;
  int informant_ = 0;
  StatusProbes::ProbePtr probe_ = std::make_shared<StatusProbes::Probe>();
};

}  // namespace tensorcall::agents
