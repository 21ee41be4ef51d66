#include "agents/peers/peer_links.h"

#include <cassert>

#include <fmt/core.h>

#include "transport/self/self_connection.h"
#include "transport/tcp/tls_connection.h"

namespace tensorcall::agents {
namespace {

using namespace std::chrono_literals;

// For news of a member to come, after its connection has.
constexpr Duration kUnknownMemberTimeout = 30s;
// A closed port most likely means that the peer has exited, and its calls must fail promptly even if the
// coordinator is stuck.
constexpr Duration kDialBackTimeoutIfAbsent = 700ms;
constexpr detail::Backoff kAskingBackoff(200ms, 2s);

bool is_built_in_tcp(const Connection& connection) {
  return typeid(connection) == typeid(transport::TcpConnection) ||
         typeid(connection) == typeid(transport::TlsConnection);
}

}  // namespace

PeerLinks::PeerLinks(std::shared_ptr<rpc::Engine> engine, std::shared_ptr<const Roster> roster,
                     Dialler dialler, std::shared_ptr<LaneBroker> lanes,
                     std::shared_ptr<const transport::CudaTransport> cuda, const Options& options)
    : engine_(std::move(engine)),
      roster_(std::move(roster)),
      dialler_(std::move(dialler)),
      lanes_(std::move(lanes)),
      cuda_(std::move(cuda)),
      own_limits_{options.credit_bytes, options.limits} {
  own_limits_.own_tag = own_limits_.peer_tag = serde::function_id(core::random_bytes(8));
}

// A peer may learn the roster first, and call at once. Its handler here may need the roster too.
void PeerLinks::admit(const std::string& transport, HandshakeResult result) {
  if (result.purpose == Purpose::lane) return lanes_->admit(std::move(result));
  std::unique_lock lock(mutex_);
  if (const std::optional<int> rank = rank_ready_for(result)) {
    lock.unlock();
    return adopt(*rank, transport, std::move(result));
  }
  early_.push_back({transport, std::move(result), core::after(kUnknownMemberTimeout)});
}

// The links of one that has left may still hold what it sent. They end by themselves, once they have a
// connection.
void PeerLinks::on_member_change(const MemberInfo& info) {
  std::vector<std::shared_ptr<rpc::Link>> of_predecessor;
  std::shared_ptr<rpc::Link> unconnected;
  if (!knows(info.rank)) {
    entries_.add(info.rank, [&](Entry& entry) { entry.member = info; });
    const std::lock_guard lock(mutex_);
    ranks_.push_back(info.rank);
  } else {
    Entry& entry = *entries_.find(info.rank);
    const Lock lock(entry.mutex);
    if (entry.member.incarnation != info.incarnation) {
      of_predecessor = entry.links;
      entry.opening = {};
      entry.outbound = {};
    }
    if (entry.member.state == MemberState::left) entry.outbound = {};
    if (info.state == MemberState::left) unconnected = std::exchange(entry.opening, {}).link;
    entry.member = info;
  }
  for (const auto& link : of_predecessor) link->close("the peer has been restarted");
  if (unconnected) unconnected->close("the peer has left the group");
  admit_early();
}

void PeerLinks::introduce(int own_rank, AskToDialBack ask) {
  own_rank_ = own_rank;
  ask_to_dial_back_ = std::move(ask);
}

void PeerLinks::serve() {
  if (const std::lock_guard lock(mutex_); !serving_) serving_ = true;
  admit_early();
}

[[gnu::hot]] std::shared_ptr<rpc::Link> PeerLinks::link_to(int rank) {
  Entry& entry = *entries_.find(rank);
  Lock lock(entry.mutex);
  if (entry.outbound && (!entry.outbound->closed() || entry.member.state == MemberState::left))
    return entry.outbound;
  return open(entry, lock);
}

PeerStats PeerLinks::stats(int rank) {
  rpc::StatsByFunction by_function;
  return stats(rank, by_function);
}

void PeerLinks::add_to(AgentStats& stats, rpc::StatsByFunction& all) {
  for (const int rank : known_ranks()) {
    rpc::StatsByFunction by_function;
    PeerStats own = this->stats(rank, by_function);
    all.add(by_function);
    if (!own.functions.empty()) stats.peers[rank] = std::move(own);
  }
  clients_.add_to(all);
  stats.functions = all.by_function();
  for (const auto& [rank, peer] : stats.peers) {
    for (const auto& [name, function] : peer.functions) {
      const auto total = stats.functions.find(name);
      if (total == stats.functions.end() || peer.transport.empty()) continue;
      std::vector<std::string>& transports = total->second.transports;
      if (std::ranges::count(transports, peer.transport) == 0) transports.push_back(peer.transport);
    }
  }
}

// `calls` is empty, and gets the peer's calls.
PeerStats PeerLinks::stats(int rank, rpc::StatsByFunction& calls) {
  Entry& entry = *entries_.find(rank);
  Lock lock(entry.mutex);
  PeerStats stats = entry.stats;
  calls.add(entry.by_function);
  for (const auto& link : entry.links) link->add_stats(stats, calls);
  lock.unlock();
  entry.cuda_paths->add_to(stats);
  const FunctionStats all = calls.in_all();
  stats.made = all.made;
  stats.served = all.served;
  stats.sent.payload_bytes = all.made.sent.payload_bytes + all.served.sent.payload_bytes;
  stats.received.payload_bytes = all.made.received.payload_bytes + all.served.received.payload_bytes;
  stats.functions = calls.by_function();
  for (auto& [name, function] : stats.functions) {
    if (!stats.transport.empty()) function.transports = {stats.transport};
  }
  return stats;
}

void PeerLinks::dial_back(int rank, std::function<void(std::string)> on_refusal) {
  if (is_leaving_) return on_refusal("it is leaving the group");
  const std::optional<MemberInfo> member = roster_->find(rank);
  if (!member) return on_refusal("it does not know this member yet");
  Entry& entry = *entries_.find(rank);
  if (entry.dialling_back.exchange(member->incarnation) == member->incarnation) return;
  dialler_.dial(*member,
                [weak = weak_from_this(), &entry, rank, on_refusal = std::move(on_refusal)](Dialled dialled) {
                  const auto self = weak.lock();
                  if (!self) return;
                  entry.dialling_back = 0;
                  if (!dialled.result.connection) return on_refusal(describe(dialled.refusals));
                  self->adopt(rank, dialled.transport, std::move(dialled.result));
                });
}

void PeerLinks::on_no_dial_back(int rank, const std::string& reason) {
  Entry& entry = *entries_.find(rank);
  Lock lock(entry.mutex);
  if (!entry.opening.has_asked) return;
  entry.opening.peers_refusal = reason;
  close_if_refused(entry, lock, false);
}

std::vector<std::shared_ptr<rpc::Link>> PeerLinks::all_links() {
  std::vector<std::shared_ptr<rpc::Link>> links;
  for (Entry* entry : linked_entries()) {
    const Lock held(entry->mutex);
    links.insert(links.end(), entry->links.begin(), entry->links.end());
  }
  return links;
}

std::set<std::uint64_t> PeerLinks::drain() {
  is_leaving_ = true;
  std::set<std::uint64_t> callers;
  for (const auto& link : all_links()) {
    if (link->peer_rank() != own_rank_ && !link->liveness().drain()) callers.insert(link->peer_incarnation());
  }
  return callers;
}

void PeerLinks::trim() {
  dials_.on_tick();
  clients_.trim();
  for (Entry* entry : linked_entries()) {
    const Lock lock(entry->mutex);
    if (entry->outbound && entry->outbound->closed()) entry->outbound = {};
    if (entry->opening.link && entry->opening.link->closed()) entry->opening = {};
    forget_closed_links(*entry);
    if (!entry->links.empty()) continue;
    const std::lock_guard listing(linked_mutex_);
    linked_.erase(entry->member.rank);
  }
  const std::lock_guard lock(mutex_);
  if (serving_)
    std::erase_if(early_, [now = core::Clock::now()](const Early& each) { return each.until < now; });
}

std::shared_ptr<rpc::Link> PeerLinks::open(Entry& entry, Lock& lock) {
  auto link = entry.outbound = add_link(entry);
  const MemberInfo member = entry.member;
  const bool asks_at_once = !member.can_be_dialled();
  entry.stats.refusals.clear();
  entry.opening = {.link = link, .has_asked = asks_at_once};
  lock.unlock();
  if (member.state == MemberState::left) {
    link->close("the peer has left the group");
  } else if (member.rank == own_rank_) {
    adopt(member.rank, "self",
          {std::make_unique<transport::SelfConnection>(engine_->pool()), member.rank, own_limits_,
           member.incarnation});
  } else {
    if (asks_at_once) keep_asking(link, kAskingBackoff);
    dials_.add(own_rank_, member.rank, [this, member, link] { return dial_if_wanted(member, link); });
  }
  return link;
}

bool PeerLinks::dial_if_wanted(const MemberInfo& member, const std::shared_ptr<rpc::Link>& link) {
  Entry& entry = *entries_.find(member.rank);
  if (const Lock lock(entry.mutex); entry.opening.link != link || link->closed()) return false;
  dialler_.dial(member, [weak = weak_from_this(), member, link](Dialled dialled) {
    const auto self = weak.lock();
    if (!self) return;
    self->on_dialled(member, link, std::move(dialled));
    self->dials_.on_end();
  });
  return true;
}

std::vector<int> PeerLinks::known_ranks() {
  const std::lock_guard lock(mutex_);
  return ranks_;
}

std::vector<PeerLinks::Entry*> PeerLinks::linked_entries() {
  std::vector<Entry*> entries;
  const std::lock_guard lock(linked_mutex_);
  for (const auto& [rank, entry] : linked_) entries.push_back(entry);
  return entries;
}

// This and the next are under the entry's lock.
void PeerLinks::forget_closed_links(Entry& entry) {
  std::erase_if(entry.links, [&](const auto& link) {
    const bool over = link->closed() && link.use_count() == 1;
    if (over) link->add_stats(entry.stats, entry.by_function);
    return over;
  });
}

std::shared_ptr<rpc::Link> PeerLinks::add_link(Entry& entry) {
  forget_closed_links(entry);
  const Member& member = entry.member;
  if (const std::lock_guard lock(linked_mutex_); entry.links.empty()) linked_[member.rank] = &entry;
  return entry.links.emplace_back(engine_->add_link(fmt::format("rank {} ({})", member.rank, member.name),
                                                    member.rank, {}, member.incarnation));
}

// Whichever connection comes first serves the calls that wait.
void PeerLinks::adopt(int rank, const std::string& transport, HandshakeResult result) {
  if (rank == -1) {
    const auto link = engine_->add_link("a client", -1, {}, result.incarnation);
    clients_.add(link);
    return attach(*link, {}, std::move(result), std::make_shared<transport::cuda::PathCounters>());
  }
  Entry& entry = *entries_.find(rank);
  Lock lock(entry.mutex);
  if (result.incarnation != entry.member.incarnation) return;
  std::shared_ptr<rpc::Link> link = std::exchange(entry.opening, {}).link;
  if (!link || link->closed()) link = add_link(entry);
  if (!entry.outbound || entry.outbound->closed()) entry.outbound = link;
  // Otherwise a restarted peer would get its predecessor's calls.
  assert(link->peer_incarnation() == result.incarnation);
  if (entry.outbound == link) entry.stats.transport = transport;
  const std::string name = entry.member.name;
  lock.unlock();
  attach(*link, name, std::move(result), entry.cuda_paths);
}

void PeerLinks::attach(rpc::Link& link, const std::string& name, HandshakeResult result,
                       std::shared_ptr<transport::cuda::PathCounters> cuda_paths) {
  // A received tensor may be kept for long, and must not keep the agent's threads and descriptors.
  auto run_elsewhere = [weak = engine_->scheduler().weak_from_this()](std::function<void()> work) {
    if (const auto scheduler = weak.lock()) scheduler->post_urgent(detail::make_task(std::move(work)));
  };
  transport::BulkRoutes routes;
  if (is_built_in_tcp(*result.connection)) routes.add(lanes_->route_for(result));
  routes.add(cuda_->route_to(name, std::move(cuda_paths), std::move(run_elsewhere)));
  result.connection->on_trusted();
  link.attach(std::move(result.connection), result.peer_limits, std::move(routes));
}

void PeerLinks::on_dialled(const MemberInfo& member, const std::shared_ptr<rpc::Link>& link,
                           Dialled dialled) {
  // If handshakes take longer than the heartbeat timeout, dropping the late ones would leave none at all.
  if (link->closed() && !(dialled.result.connection && lacks_connection(member.rank))) return;
  for (const auto& [transport, reason] : dialled.refusals)
    engine_->logger().log(LogLevel::info, "cannot use {} to reach rank {}: {}", transport, member.rank,
                          reason);
  Entry& entry = *entries_.find(member.rank);
  Lock lock(entry.mutex);
  entry.stats.refusals = dialled.refusals;
  if (dialled.result.connection) {
    lock.unlock();
    engine_->logger().log(LogLevel::info, "connected to {} over {}", link->peer(), dialled.transport);
    return adopt(member.rank, dialled.transport, std::move(dialled.result));
  }
  if (entry.opening.link != link) return;
  entry.opening.own_refusal = describe(dialled.refusals);
  if (std::exchange(entry.opening.has_asked, true)) return close_if_refused(entry, lock, false);
  lock.unlock();
  keep_asking(link, kAskingBackoff);
  if (!dialled.is_absent) return;
  engine_->run_at(core::after(kDialBackTimeoutIfAbsent),
                  detail::make_task([weak = weak_from_this(), &entry, weak_link = std::weak_ptr(link)] {
                    const auto self = weak.lock();
                    if (!self) return;
                    Lock held(entry.mutex);
                    if (entry.opening.link == weak_link.lock()) close_if_refused(entry, held, true);
                  }));
}

// The request is lost or refused if a control link on its way is down, as it is when a reset has hit them
// all.
void PeerLinks::keep_asking(const std::shared_ptr<rpc::Link>& link, detail::Backoff backoff) {
  const Duration pause = backoff.next();
  Entry& entry = *entries_.find(link->peer_rank());
  Lock lock(entry.mutex);
  if (entry.opening.link != link || link->closed()) return;
  // A dial into NAT gets no answer, whether or not the member is alive.
  if (pause >= kDialBackTimeoutIfAbsent && entry.member.behind_nat && entry.opening.peers_refusal) {
    entry.opening.own_refusal = "it is behind NAT";
    return close_if_refused(entry, lock, true);
  }
  entry.opening.peers_refusal.reset();
  lock.unlock();
  ask_to_dial_back_(link->peer_rank());
  engine_->run_at(core::after(pause), detail::make_task([weak = weak_from_this(), link, backoff] {
                    if (const auto self = weak.lock()) self->keep_asking(link, backoff);
                  }));
}

bool PeerLinks::lacks_connection(int rank) {
  Entry& entry = *entries_.find(rank);
  const Lock lock(entry.mutex);
  return entry.opening.link || !entry.outbound || entry.outbound->closed();
}

void PeerLinks::close_if_refused(Entry& entry, Lock& lock, bool waited_enough) {
  if (!entry.opening.own_refusal || !(entry.opening.peers_refusal || waited_enough)) return;
  const Opening opening = std::exchange(entry.opening, {});
  lock.unlock();
  opening.link->close(fmt::format("no transport reaches the peer; {}; nor can it dial back: {}",
                                  *opening.own_refusal, opening.peers_refusal.value_or("no answer")));
}

// Under `mutex_`. The roster lists a new incarnation before its entry does, and `adopt` would drop a
// connection that came in between.
std::optional<int> PeerLinks::rank_ready_for(const HandshakeResult& result) {
  if (serving_ && result.purpose == Purpose::client) return -1;
  const std::uint64_t incarnation = result.incarnation;
  const std::optional<int> rank = serving_ ? roster_->rank_of_incarnation(incarnation) : std::nullopt;
  if (!rank || !knows(*rank)) return std::nullopt;
  Entry& entry = *entries_.find(*rank);
  const Lock lock(entry.mutex);
  return entry.member.incarnation == incarnation ? rank : std::nullopt;
}

void PeerLinks::admit_early() {
  std::vector<std::pair<int, Early>> due;
  {
    const std::lock_guard lock(mutex_);
    for (Early& each : std::exchange(early_, {})) {
      const std::optional<int> rank = rank_ready_for(each.result);
      rank ? void(due.emplace_back(*rank, std::move(each))) : early_.push_back(std::move(each));
    }
  }
  for (auto& [rank, each] : due) adopt(rank, each.transport, std::move(each.result));
}

}  // namespace tensorcall::agents
