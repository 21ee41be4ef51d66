#include "agents/peers.h"

#include <fmt/core.h>

#include "transport/self/self_connection.h"

namespace tensorcall::agents {

Peers::Peers(std::shared_ptr<rpc::Engine> engine, std::shared_ptr<Authenticator> authenticator,
             std::vector<std::shared_ptr<Transport>> transports,
             std::shared_ptr<const transport::CudaTransport> cuda, const Options& options)
    : engine_(std::move(engine)),
      authenticator_(std::move(authenticator)),
      transports_(std::move(transports)),
      cuda_(std::move(cuda)),
      own_rank_(options.rank),
      own_terms_{options.credit_bytes, options.limits} {}

// A peer may learn the roster first, and call at once. Its handler here may need the roster too.
void Peers::admit(const std::string& transport, Admission admission) {
  if (const std::lock_guard lock(mutex_); !serving_)
    return void(early_.emplace_back(transport, std::move(admission)));
  if (admission.rank < 0 || admission.rank >= std::ssize(entries_)) return;
  Entry& entry = entries_[admission.rank];
  std::unique_lock lock(entry.mutex);
  const auto link = add_link(admission.rank);
  if (!entry.outbound || entry.outbound->closed()) {
    entry.outbound = link;
    entry.stats.transport = transport;
  }
  lock.unlock();
  attach(admission.rank, *link, std::move(admission.connection), admission.terms);
}

void Peers::set_roster(Roster roster) {
  entries_ = std::vector<Entry>(roster.size());
  for (int rank = 0; rank < std::ssize(roster); ++rank) {
    ranks_.emplace(roster[rank].name, rank);
    entries_[rank].member = std::move(roster[rank]);
  }
}

void Peers::serve() {
  std::unique_lock lock(mutex_);
  serving_ = true;
  auto early = std::exchange(early_, {});
  lock.unlock();
  for (auto& [transport, admission] : early) admit(transport, std::move(admission));
}

int Peers::rank_of(std::string_view name) const {
  const auto found = ranks_.find(name);
  return found != ranks_.end() ? found->second : -1;
}

std::shared_ptr<rpc::Link> Peers::link_to(int rank) {
  Entry& entry = entries_[rank];
  std::unique_lock lock(entry.mutex);
  if (entry.outbound && !entry.outbound->closed()) return entry.outbound;
  auto link = entry.outbound = add_link(rank);
  entry.stats.refusals.clear();
  if (rank == own_rank_) entry.stats.transport = "self";
  lock.unlock();
  if (rank == own_rank_) {
    attach(rank, *link, std::make_unique<transport::SelfConnection>(engine_->pool()), own_terms_);
  } else {
    dial(rank, link, 0);
  }
  return link;
}

PeerStats Peers::stats(int rank) {
  Entry& entry = entries_[rank];
  const std::lock_guard lock(entry.mutex);
  PeerStats stats = entry.stats;
  for (const auto& link : entry.links) link->add_stats(stats);
  entry.cuda_tally->add_to(stats);
  return stats;
}

// Under the entry's lock.
std::shared_ptr<rpc::Link> Peers::add_link(int rank) {
  Entry& entry = entries_[rank];
  std::erase_if(entry.links, [&](const auto& link) {
    const bool over = link->closed() && link.use_count() == 1;
    if (over) link->add_stats(entry.stats);
    return over;
  });
  return entry.links.emplace_back(engine_->add_link(fmt::format("rank {} ({})", rank, entry.member.name)));
}

void Peers::attach(int rank, rpc::Link& link, std::unique_ptr<Connection> connection,
                   const rpc::Terms& terms) {
  // A received tensor may be kept for long, and must not keep the agent's threads and descriptors.
  auto run_elsewhere = [weak = engine_->scheduler().weak_from_this()](std::function<void()> work) {
    if (const auto scheduler = weak.lock()) scheduler->post_urgent(detail::make_task(std::move(work)));
  };
  const Entry& entry = entries_[rank];
  link.attach(
      cuda_->wrap(std::move(connection), entry.member.name, entry.cuda_tally, std::move(run_elsewhere)),
      terms);
}

void Peers::dial(int rank, const std::shared_ptr<rpc::Link>& link, std::size_t choice) {
  Entry& entry = entries_[rank];
  if (choice == transports_.size()) {
    std::string reasons;
    for (const auto& [name, reason] : stats(rank).refusals) {
      if (name != transport::CudaTransport::kName) reasons += fmt::format("; {}: {}", name, reason);
    }
    return link->close("no transport reaches the peer" + reasons);
  }
  const std::string name = transports_[choice]->name();
  // The outcome may come on the event loop, which must neither write calls nor free their arguments.
  const auto on_admission = [weak = weak_from_this(), rank, link, choice](Admission admission) {
    link->engine().scheduler().post_urgent(
        detail::make_task([weak, rank, link, choice, admission = std::move(admission)]() mutable {
          if (const auto self = weak.lock()) self->on_dialled(rank, link, choice, std::move(admission));
        }));
  };
  const auto offered = entry.member.endpoints.find(name);
  if (offered == entry.member.endpoints.end())
    return on_admission({.refusal = "the peer does not listen on it"});
  try {
    authenticator_->connect(*transports_[choice], offered->second, on_admission);
  } catch (const std::exception& error) {
    on_admission({.refusal = error.what()});
  }
}

void Peers::on_dialled(int rank, const std::shared_ptr<rpc::Link>& link, std::size_t choice,
                       Admission admission) {
  if (link->closed()) return;
  const std::string name = transports_[choice]->name();
  if (!admission.connection || admission.rank != rank) {
    refuse(rank, name, admission.connection ? "another rank answered at that address" : admission.refusal);
    return dial(rank, link, choice + 1);
  }
  {
    const std::lock_guard lock(entries_[rank].mutex);
    entries_[rank].stats.transport = name;
  }
  engine_->logger().log(LogLevel::info, "connected to {} over {}", link->peer(), name);
  attach(admission.rank, *link, std::move(admission.connection), admission.terms);
}

void Peers::refuse(int rank, const std::string& transport, const std::string& reason) {
  engine_->logger().log(LogLevel::info, "cannot use {} to reach rank {}: {}", transport, rank, reason);
  const std::lock_guard lock(entries_[rank].mutex);
  entries_[rank].stats.refusals[transport] = reason;
}

}  // namespace tensorcall::agents
