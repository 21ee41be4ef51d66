// The implementation of ProcessGroupAgent and of Client. It owns the transports, the engine and the
// membership, and starts and stops them as the agent joins and leaves. Thread-safe.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include <tensorcall/agent.h>

#include "agents/peers/peer_links.h"
#include "transport/cuda/cuda_transport.h"
#include "transport/shm/shm_transport.h"

namespace tensorcall {
namespace agents {

class Collectives;
class Directory;
class EventQueue;
class IdleCheck;
class Membership;
class MetricsEndpoint;
class Relay;
struct Secret;

}  // namespace agents

namespace detail {

class Group {
 public:
  enum class Role : std::uint8_t { member, client };

  explicit Group(Options options, Role role = Role::member);
  ~Group();

  // For the destructor of its owner, which was made in `lineage`.
  static void end(std::unique_ptr<Group>& group, const Lineage& lineage) noexcept;
  static std::unique_ptr<ProcessGroupAgent> make_owner(Options options, Role role) {
    return std::unique_ptr<ProcessGroupAgent>(
        new ProcessGroupAgent(std::make_unique<Group>(std::move(options), role)));
  }
  static Group& of(const ProcessGroupAgent& agent) noexcept { return *agent.owned_; }

  const Options& options() const noexcept { return options_; }
  bool is_client() const noexcept { return directory_ != nullptr; }
  rpc::Engine& engine() const noexcept { return *engine_; }
  agents::Roster& roster() const noexcept { return *roster_; }
  agents::Relay& relay() const noexcept { return *relay_; }
  agents::Collectives& collectives() const noexcept { return *collectives_; }
  // In an elastic group, -1 until it is given one.
  int rank() const noexcept { return rank_.load(std::memory_order_relaxed); }
  int world_size() const noexcept;

  void serve(std::string_view name, std::unique_ptr<Handler> handler, const ServeOptions& options);
  void join();
  // If it leaves handlers behind, as agents::IdleCheck says, it only disconnects.
  void shutdown(Duration timeout, Duration orphan_timeout = kNoTimeout);
  // Waits for a while until the peers have the one-way calls that this agent has accepted.
  void flush_sends() noexcept;
  // Fails every call and closes every connection, and waits for nothing. Not beside `join` or `shutdown`.
  void disconnect() noexcept;
  // That, and then waits for the running handlers. It must come before the destructor.
  void leave() noexcept;
  Buffer allocate(std::size_t size, Device device);
  // Replaces CudaStreamScope. `find` gets a GPU's index, and runs without locks on the thread that sends,
  // receives or allocates. Before anything else is called.
  void find_streams_with(std::function<void*(int)> find);
  void expect_copies_out() noexcept { cuda_->expect_copies_out(); }
  static constexpr auto kHandOverTo = transport::CudaTransport::hand_over_to;
  static constexpr auto kCopyAll = transport::CudaTransport::copy_all;

  // A peer like an actor's handle, which must not outlive the reference.
  static Peer methods_of(const Reference& reference) {
    Peer peer = reference;
    peer.is_actor_ = true;
    return peer;
  }
  // The same peer without its name, which spares a second search.
  static Peer with_rank(Peer peer, int rank) noexcept { return peer.named_ ? Peer(rank) : peer; }
  bool holds(const Value& reference) const noexcept {
    return joined_.load(std::memory_order_acquire) && engine_->references().holds(reference);
  }

  // From when it listens.
  AgentStats stats() const;
  // `calls` is empty, and gets the counters from which the statistics by function are taken.
  AgentStats stats(rpc::StatsByFunction& calls) const;

  // These throw UsageError before `join`, and `callee` and `keep` also after leaving.
  agents::PeerLinks& peers() const;
  std::vector<Member> members() const;
  std::optional<int> find(Peer peer) const;
  int rank_of(Peer peer) const;
  std::string name_of(Peer peer) const { return roster_->find(rank_of(peer))->name; }
  rpc::Engine::Callee callee(Peer peer, const CallOptions& options) const;
  Value keep(const Value& value) const;
  Value local(const Value& reference, Duration timeout) const;
  // The values of `root`, or else of all `ranks`, in rank order.
  std::vector<Value> collect(const Caller& caller, const std::string& what, std::vector<int> ranks,
                             std::optional<int> root, const Value& own) const;

 private:
  using Transports = std::vector<std::shared_ptr<Transport>>;

  std::shared_ptr<agents::Authenticator> make_authenticator(const agents::Secret& secret,
                                                            std::string group_id);
  void make_peers(std::shared_ptr<agents::Authenticator> authenticator, agents::Purpose purpose);
  void trim();
  void connect();
  void enter(core::Time deadline);
  agents::MemberInfo listen(agents::Authenticator& authenticator,
                            const std::shared_ptr<agents::EventQueue>& events);
  void listen_for_lanes(agents::Authenticator& authenticator);
  void listen_for_observers(const agents::Secret& secret);
  void drain(core::Time deadline, agents::IdleCheck& check);

  const Options options_;
  const std::uint64_t incarnation_;
  core::EventLoop loop_;
  const std::shared_ptr<transport::CudaTransport> cuda_;
  const std::shared_ptr<rpc::Engine> engine_;
  const std::shared_ptr<Transport> tcp_;
  const std::shared_ptr<transport::ShmTransport> shm_;
  const Transports transports_;
  const std::shared_ptr<Transport> for_rendezvous_;
  const std::shared_ptr<agents::Roster> roster_;
  const std::unique_ptr<agents::Relay> relay_;
  const std::unique_ptr<agents::Collectives> collectives_;
  // Null unless it is a client.
  const std::unique_ptr<agents::Directory> directory_;
  std::atomic<int> rank_;

  std::mutex authenticators_mutex_;
  std::vector<std::weak_ptr<agents::Authenticator>> authenticators_;

  // Held through `join` and `shutdown`.
  std::mutex mutex_;
  std::vector<std::unique_ptr<Listener>> listeners_;
  std::unique_ptr<agents::MetricsEndpoint> metrics_;
  std::shared_ptr<agents::LaneBroker> lanes_;
  std::shared_ptr<agents::PeerLinks> peers_;
  std::atomic<bool> may_flush_{true};
  std::unique_ptr<agents::Membership> membership_;
  // Release and acquire: it publishes the peers.
  std::atomic<bool> joined_{false};
};

}  // namespace detail
}  // namespace tensorcall
