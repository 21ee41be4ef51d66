#include "agents/group.h"

#include <algorithm>

#include <fmt/core.h>

#include "agents/listening.h"
#include "agents/settings.h"
#include "agents/token.h"
#include "transport/tcp/tcp_transport.h"

namespace tensorcall::detail {

Group::Group(Options options)
    : options_(agents::checked(std::move(options))),
      cuda_(std::make_shared<transport::CudaTransport>(options_)),
      engine_(std::make_shared<rpc::Engine>(options_, [cuda = cuda_](Frame& frame) { cuda->stage(frame); })),
      tcp_(std::make_shared<transport::TcpTransport>(loop_)),
      shm_(std::make_shared<transport::ShmTransport>(loop_)),
      transports_(choose_transports()) {}

void Group::serve(std::string_view name, std::unique_ptr<Handler> handler, const ServeOptions& options) {
  if (engine_->closing()) throw UsageError("this agent has left its group, and can serve nothing more");
  engine_->registry().add(name, std::move(handler), options);
}

void Group::join() {
  if (engine_->scheduler().owns_current_thread()) throw UsageError("a handler cannot call join");
  const std::lock_guard lock(mutex_);
  if (peers_ || engine_->closing()) throw UsageError("an agent joins once: make a new one to join again");
  const core::Time deadline = core::after(options_.join_timeout);
  try {
    const std::string token = options_.token.empty() ? agents::user_token() : options_.token;
    engine_->start(loop_, [this] {
      shm_->trim();
      cuda_->trim();
    });
    const auto for_calls = make_authenticator(token, "calls");
    peers_ = std::make_shared<agents::Peers>(engine_, for_calls, transports_, cuda_, options_);
    agents::Meeting meeting{options_, engine_, tcp_, [this, token](const std::string& nonce) {
                              return make_authenticator(token, "rendezvous" + nonce);
                            }};
    membership_ = (options_.rank == 0 ? agents::make_coordinator : agents::make_follower)(std::move(meeting));
    peers_->set_roster(membership_->join(listen(*for_calls), deadline));
    for (const auto& [name, map] : options_.device_maps) {
      if (peers_->rank_of(name) < 0)
        throw UsageError(
            fmt::format("device_maps names '{}', but no member of the group has that name", name));
    }
  } catch (...) {
    leave();
    throw;
  }
  joined_.store(true, std::memory_order_release);
  peers_->serve();
}

void Group::shutdown(Duration timeout) {
  if (engine_->scheduler().owns_current_thread()) {
    throw UsageError("a handler or continuation cannot call shutdown, which would wait for it");
  }
  const std::lock_guard lock(mutex_);
  if (engine_->closing()) return;
  try {
    if (membership_) membership_->shutdown(core::after(timeout));
  } catch (...) {
    // A handler that is stuck may be the very cause, so only the destructor waits for handlers.
    disconnect();
    throw;
  }
  leave();
}

void Group::find_streams_with(std::function<void*(int)> find) { cuda_->find_streams_with(std::move(find)); }

Buffer Group::allocate(std::size_t size, Device device) {
  if (!device.is_cpu()) return cuda_->allocate(size, device.index);
  const bool can_share = std::find(transports_.begin(), transports_.end(), shm_) != transports_.end();
  std::optional<Buffer> shared = can_share ? shm_->allocate(size) : std::nullopt;
  return shared ? std::move(*shared) : engine_->pool().allocate(size);
}

agents::Peers& Group::peers() const {
  if (!joined_.load(std::memory_order_acquire))
    throw UsageError("this agent has not joined a group: call join first");
  return *peers_;
}

int Group::rank_of(Peer peer) const {
  const agents::Peers& known = peers();
  if (peer.named_) {
    const int rank = known.rank_of(peer.name_);
    if (rank < 0) throw UsageError(fmt::format("no member of the group is named '{}'", peer.name_));
    return rank;
  }
  if (peer.rank_ < 0 || peer.rank_ >= options_.world_size) {
    throw UsageError(
        fmt::format("there is no rank {}: the group has ranks 0 to {}", peer.rank_, options_.world_size - 1));
  }
  return static_cast<int>(peer.rank_);
}

std::shared_ptr<rpc::Link> Group::link_to(Peer peer) const {
  const int rank = rank_of(peer);
  if (engine_->closing()) throw UsageError("this agent has left its group, and can make no more calls");
  return peers_->link_to(rank);
}

std::vector<std::shared_ptr<Transport>> Group::choose_transports() const {
  std::vector<std::shared_ptr<Transport>> available = options_.custom_transports;
  if (std::find(available.begin(), available.end(), nullptr) != available.end()) {
    throw UsageError("custom_transports holds a null pointer");
  }
  available.insert(available.end(), {shm_, tcp_});
  std::vector<std::shared_ptr<Transport>> chosen;
  for (const std::string& name : options_.transports) {
    const auto found = std::find_if(available.begin(), available.end(),
                                    [&](const auto& each) { return each->name() == name; });
    if (found != available.end()) {
      if (std::find(chosen.begin(), chosen.end(), *found) == chosen.end()) chosen.push_back(*found);
    } else if (name == "tensorpipe") {
      engine_->logger().log(LogLevel::warning, "skipping the transport '{}', which this build does not have",
                            name);
    } else if (name != transport::CudaTransport::kName) {
      throw UsageError(fmt::format(
          "transports (TENSORCALL_TRANSPORTS) names '{}', but the choices are shm, tcp and cuda_ipc", name));
    }
  }
  if (chosen.empty())
    throw UsageError("transports (TENSORCALL_TRANSPORTS) names none that can be used: add shm or tcp");
  return chosen;
}

// The purpose keeps a rank that is looking for rank 0 from mistaking another listener of the group for it.
std::shared_ptr<agents::Authenticator> Group::make_authenticator(const std::string& token,
                                                                 std::string_view purpose) {
  agents::Credentials credentials{token,
                                  fmt::format("{} {} {}", purpose, options_.master_port, options_.job_id),
                                  options_.rank,
                                  {options_.credit_bytes, options_.limits}};
  return authenticators_.emplace_back(
      std::make_shared<agents::Authenticator>(engine_, loop_, std::move(credentials)));
}

agents::Member Group::listen(agents::Authenticator& authenticator) {
  agents::Member self{options_.name};
  if (options_.world_size == 1) return self;
  const std::string host = agents::call_host(options_);
  for (const auto& transport : transports_) {
    const std::string name = transport->name();
    const bool in_range = transport == tcp_ && options_.port_range.first != 0;
    try {
      auto listener = agents::listen_on_first_free(
          authenticator, *transport, host, in_range ? agents::call_ports(options_) : agents::Ports{0},
          [peers = peers_, name](agents::Admission admission) { peers->admit(name, std::move(admission)); });
      if (!listener) continue;
      self.endpoints[name] = listener->endpoint();
      listeners_.push_back(std::move(listener));
    } catch (const std::exception& error) {
      if (in_range) throw JoinError(agents::describe_full_range(options_, error.what()));
      engine_->logger().log(LogLevel::warning, "peers cannot reach this agent over {}: {}", name,
                            error.what());
    }
  }
  return self;
}

void Group::disconnect() noexcept {
  listeners_.clear();
  for (const auto& authenticator : authenticators_) authenticator->close();
  engine_->close("this agent has left its group");
  membership_.reset();
}

void Group::leave() noexcept {
  disconnect();
  engine_->stop();
  loop_.stop();
  cuda_->close();
}

}  // namespace tensorcall::detail
