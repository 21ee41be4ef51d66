// The links to the other members. One opens on first use, over the best transport that works, and again after
// it was lost. If a member cannot be dialled, it is asked to dial back. If two dial each other at once they
// keep both links. Thread-safe.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <tensorcall/detail/backoff.h>

#include "agents/clients/client_links.h"
#include "agents/peers/dial_queue.h"
#include "agents/peers/dialler.h"
#include "agents/peers/lane_broker.h"
#include "agents/peers/rank_table.h"
#include "transport/cuda/cuda_transport.h"

namespace tensorcall::agents {

class PeerLinks : public std::enable_shared_from_this<PeerLinks> {
 public:
  // It gets a rank, from any thread. The answer is a connection, or `on_no_dial_back`.
  using AskToDialBack = std::function<void(int)>;

  PeerLinks(std::shared_ptr<rpc::Engine> engine, std::shared_ptr<const Roster> roster, Dialler dialler,
            std::shared_ptr<LaneBroker> lanes, std::shared_ptr<const transport::CudaTransport> cuda,
            const Options& options);

  // Takes a connection that a peer or a client opened. It is set aside until `serve`, and until
  // `on_member_change` has announced that incarnation.
  void admit(const std::string& transport, HandshakeResult result);
  // For the roster's writer, after each change.
  void on_member_change(const MemberInfo& info);
  // Once, before any link is asked for.
  void introduce(int own_rank, AskToDialBack ask);
  void serve();

  // Whether the rank has ever had a member. The functions below need that.
  bool knows(std::int64_t rank) const noexcept { return entries_.find(rank) != nullptr; }
  std::shared_ptr<rpc::Link> link_to(int rank);
  PeerStats stats(int rank);
  // `all` is empty, and gets the calls of every peer and client.
  void add_to(AgentStats& stats, rpc::StatsByFunction& all);
  rpc::Presence presence_of_client(std::uint64_t incarnation) { return clients_.presence_of(incarnation); }
  // For a peer that has asked.
  void dial_back(int rank, std::function<void(std::string)> on_refusal);
  void on_no_dial_back(int rank, const std::string& reason);

  // Has every peer start no more calls here. Returns the incarnations that still may: call it until there are
  // none.
  std::set<std::uint64_t> drain();
  std::vector<std::shared_ptr<rpc::Link>> all_links();
  // About once a second.
  void trim();

 private:
  // A link that waits for a connection, from either side.
  struct Opening {
    std::shared_ptr<rpc::Link> link;
    bool has_asked = false;
    // Why each side's dialling failed.
    std::optional<std::string> own_refusal;
    std::optional<std::string> peers_refusal;
  };

  struct Entry {
    core::YieldingMutex mutex;
    MemberInfo member;
    // The one that this agent's calls use.
    std::shared_ptr<rpc::Link> outbound;
    Opening opening;
    // The incarnation that is being dialled because it has asked, which it may do several times.
    std::atomic<std::uint64_t> dialling_back = 0;
    std::vector<std::shared_ptr<rpc::Link>> links;
    // With the counts of the links that are no longer listed.
    PeerStats stats;
    rpc::StatsByFunction by_function;
    const std::shared_ptr<transport::cuda::PathCounters> cuda_paths =
        std::make_shared<transport::cuda::PathCounters>();
  };

  struct Early {
    std::string transport;
    HandshakeResult result;
    core::Time until;
  };

  using Lock = std::unique_lock<core::YieldingMutex>;

  std::shared_ptr<rpc::Link> open(Entry& entry, Lock& lock);
  PeerStats stats(int rank, rpc::StatsByFunction& calls);
  std::vector<int> known_ranks();
  std::vector<Entry*> linked_entries();
  static void forget_closed_links(Entry& entry);
  std::shared_ptr<rpc::Link> add_link(Entry& entry);
  void adopt(int rank, const std::string& transport, HandshakeResult result);
  void attach(rpc::Link& link, const std::string& name, HandshakeResult result,
              std::shared_ptr<transport::cuda::PathCounters> cuda_paths);
  bool dial_if_wanted(const MemberInfo& member, const std::shared_ptr<rpc::Link>& link);
  void on_dialled(const MemberInfo& member, const std::shared_ptr<rpc::Link>& link, Dialled dialled);
  void keep_asking(const std::shared_ptr<rpc::Link>& link, detail::Backoff backoff);
  bool lacks_connection(int rank);
  static void close_if_refused(Entry& entry, Lock& lock, bool waited_enough);
  std::optional<int> rank_ready_for(const HandshakeResult& result);
  void admit_early();

  const std::shared_ptr<rpc::Engine> engine_;
  const std::shared_ptr<const Roster> roster_;
  const Dialler dialler_;
  const std::shared_ptr<LaneBroker> lanes_;
  const std::shared_ptr<const transport::CudaTransport> cuda_;
  rpc::PeerLimits own_limits_;
  int own_rank_ = -1;
  AskToDialBack ask_to_dial_back_;
  RankTable<Entry> entries_;
  ClientLinks clients_;
  DialQueue dials_;
  std::atomic<bool> is_leaving_{false};

  std::mutex mutex_;
  std::vector<int> ranks_;
  bool serving_ = false;
  std::vector<Early> early_;

  // It is taken under an entry's lock.
  std::mutex linked_mutex_;
  // The entries that have links, which in a large group are few.
  std::map<int, Entry*> linked_;
};

}  // namespace tensorcall::agents
