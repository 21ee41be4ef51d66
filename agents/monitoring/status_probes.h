// Asks the members of a running group about themselves, from outside it. Thread-safe. It must outlive its
// engine's threads.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "agents/peers/dialler.h"
#include "serde/control_types.h"

namespace tensorcall::agents {

class StatusProbes {
 public:
  // One member, or one port that may be rank 0's.
  struct Probe {
    bool is_settled() const noexcept { return report || !(is_dialling || is_asked); }

    bool is_dialling = false;
    std::shared_ptr<rpc::Link> link;
    std::string transport;
    bool is_asked = false;
    std::optional<wire::Report> report;
    std::string failure;
    bool has_wrong_terms = false;
  };
  // Only this class looks inside one.
  using ProbePtr = std::shared_ptr<Probe>;

  // Rank 0's reports, from the first of its addresses at which any group has answered.
  struct Found {
    std::vector<wire::Report> groups;
    std::string home;
    // Why there is none.
    std::string refusal;
    // Trying again is of no use.
    bool is_final = false;
  };

  // `question` is one of those in status_server.h.
  StatusProbes(std::shared_ptr<rpc::Engine> engine, std::string question)
      : engine_(std::move(engine)), question_(std::move(question)) {}

  // Tries the ports that rank 0 keeps for outsiders. Throws JoinError if it has no address.
  Found find_groups(const Options& options, Authenticator& authenticator, Transport& tcp);
  // Asks again, and dials first if need be.
  void ask(const ProbePtr& probe, const MemberInfo& member, const Dialler& dialler);
  // Returns copies, once all are settled or the time is up.
  std::vector<Probe> await(const std::vector<ProbePtr>& probes, Duration timeout);

 private:
  void open(const ProbePtr& probe, HandshakeResult result, const std::string& transport = {});
  template <class Change>
  void change(Change make);

  const std::shared_ptr<rpc::Engine> engine_;
  const std::string question_;
  // Guards every Probe. It is taken under a link's lock, so no link is called under it.
  std::mutex mutex_;
  std::condition_variable changed_;
};

// Says where the group was looked for, and why that failed.
std::string describe_search(const Options& options, const std::string& refusal);

}  // namespace tensorcall::agents
