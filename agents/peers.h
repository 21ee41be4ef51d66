// The links to the other members. One opens on first use, over the best transport that works, and again after
// it was lost. If two members dial each other at once they keep both links, each calling over its own.
// Thread-safe.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "agents/authenticator.h"
#include "agents/roster.h"
#include "transport/cuda/cuda_transport.h"

namespace tensorcall::agents {

class Peers : public std::enable_shared_from_this<Peers> {
 public:
  // `transports` are in order of preference.
  Peers(std::shared_ptr<rpc::Engine> engine, std::shared_ptr<Authenticator> authenticator,
        std::vector<std::shared_ptr<Transport>> transports,
        std::shared_ptr<const transport::CudaTransport> cuda, const Options& options);

  // Takes a connection that a peer opened. Its calls wait until `serve`.
  void admit(const std::string& transport, Admission admission);

  // Called once each, in this order. The functions below need the first.
  void set_roster(Roster roster);
  void serve();

  // -1 if no member has that name.
  int rank_of(std::string_view name) const;
  const std::string& name_of(int rank) const { return entries_[rank].member.name; }
  std::shared_ptr<rpc::Link> link_to(int rank);
  PeerStats stats(int rank);

 private:
  struct Entry {
    Member member;
    rpc::PoliteMutex mutex;
    // The one that this agent's calls use.
    std::shared_ptr<rpc::Link> outbound;
    std::vector<std::shared_ptr<rpc::Link>> links;
    // With the counts of the links that are no longer listed.
    PeerStats stats;
    std::shared_ptr<transport::cuda::Tally> cuda_tally = std::make_shared<transport::cuda::Tally>();
  };

  std::shared_ptr<rpc::Link> add_link(int rank);
  void attach(int rank, rpc::Link& link, std::unique_ptr<Connection> connection, const rpc::Terms& terms);
  void dial(int rank, const std::shared_ptr<rpc::Link>& link, std::size_t choice);
  void on_dialled(int rank, const std::shared_ptr<rpc::Link>& link, std::size_t choice, Admission admission);
  void refuse(int rank, const std::string& transport, const std::string& reason);

  const std::shared_ptr<rpc::Engine> engine_;
  const std::shared_ptr<Authenticator> authenticator_;
  const std::vector<std::shared_ptr<Transport>> transports_;
  const std::shared_ptr<const transport::CudaTransport> cuda_;
  const int own_rank_;
  const rpc::Terms own_terms_;

  std::vector<Entry> entries_;
  std::map<std::string, int, std::less<>> ranks_;

  std::mutex mutex_;
  bool serving_ = false;
  std::vector<std::pair<std::string, Admission>> early_;
};

}  // namespace tensorcall::agents
