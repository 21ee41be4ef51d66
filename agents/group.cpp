#include "agents/group.h"

#include <algorithm>
#include <numeric>
#include <thread>

#include <fmt/core.h>

#include <tensorcall/detail/backoff.h>

#include "agents/auth/listen_ports.h"
#include "agents/clients/directory.h"
#include "agents/collectives/collectives.h"
#include "agents/config/option_text.h"
#include "agents/config/token.h"
#include "agents/config/validate_options.h"
#include "agents/flushing.h"
#include "agents/membership/membership.h"
#include "agents/monitoring/metrics_endpoint.h"
#include "agents/monitoring/resource_sampler.h"
#include "agents/monitoring/status_server.h"
#include "agents/reference_network.h"
#include "agents/relay/relay.h"
#include "agents/transport_choice.h"
#include "core/os/interruption.h"
#include "core/trace/text.h"
#include "core/values/own_views.h"
#include "transport/tcp/tcp_transport.h"
#include "transport/tensorpipe/tensorpipe_transport.h"

namespace tensorcall::detail {

Group::Group(Options options, Role role)
    : options_((role == Role::client ? agents::checked_for_outsider
                                     : agents::checked)(agents::with_sound_text(std::move(options)))),
      incarnation_(std::stoull(core::random_hex(7), nullptr, 16) + 1),
      cuda_(std::make_shared<transport::CudaTransport>(options_)),
      engine_(
          std::make_shared<rpc::Engine>(options_, std::bind_front(&transport::CudaTransport::stage, cuda_))),
      tcp_(std::make_shared<transport::TcpTransport>(loop_)),
      shm_(std::make_shared<transport::ShmTransport>(loop_)),
      transports_(agents::transports_for_calls(options_, shm_, tcp_, engine_)),
      for_rendezvous_(agents::transport_for_rendezvous(options_, tcp_)),
      roster_(std::make_shared<agents::Roster>(engine_->scheduler(), engine_->logger())),
      relay_(std::make_unique<agents::Relay>(*engine_, *roster_, incarnation_,
                                             [this](std::int64_t rank) {
                                               return peers_->knows(rank)
                                                          ? peers_->link_to(static_cast<int>(rank))
                                                          : nullptr;
                                             })),
      collectives_(std::make_unique<agents::Collectives>(*engine_, *roster_, *relay_)),
      directory_(role == Role::client ? std::make_unique<agents::Directory>(engine_, *roster_) : nullptr),
      rank_(options_.rank) {
  engine_->stack_with(std::bind_front(&transport::CudaTransport::stack, cuda_));
}

Group::~Group() = default;

void Group::end(std::unique_ptr<Group>& group, const Lineage& lineage) noexcept {
  if (lineage.forked()) {
    // The parent's threads may have left any part locked or half changed, so a child keeps all of it.
    std::ignore = group.release();
    return;
  }
  if (std::uncaught_exceptions() == 0) group->flush_sends();
  // Handlers that are still running may use the agent, so it leaves before any part of it is destroyed.
  group->leave();
}

int Group::world_size() const noexcept {
  return options_.elastic ? static_cast<int>(roster_->members().size()) : options_.world_size;
}

void Group::serve(std::string_view name, std::unique_ptr<Handler> handler, const ServeOptions& options) {
  if (engine_->closing()) throw UsageError("this agent has left its group, and can serve nothing more");
  engine_->registry().add(name, std::move(handler), options);
}

void Group::join() {
  if (engine_->scheduler().owns_current_thread()) throw UsageError("a handler cannot call join");
  const std::lock_guard lock(mutex_);
  if (peers_ || engine_->closing()) throw UsageError("an agent joins once: make a new one to join again");
  try {
    is_client() ? connect() : enter(core::after(options_.join_timeout));
  } catch (...) {
    leave();
    throw;
  }
}

void Group::shutdown(Duration timeout, Duration orphan_timeout) {
  if (engine_->scheduler().owns_current_thread()) {
    throw UsageError("a handler or continuation cannot call shutdown, which would wait for it");
  }
  const std::lock_guard lock(mutex_);
  if (!membership_ && engine_->closing()) return;
  engine_->begin_shutdown(options_.elastic);
  agents::IdleCheck check(*engine_, *roster_, orphan_timeout);
  try {
    const core::TraceScope waiting(engine_->tracer().get(), core::Category::wait, "shutdown");
    // One that was put out of its group has nothing to wait for, and learns that here.
    if (membership_ && (!options_.elastic || engine_->closing())) {
      membership_->shutdown(core::after(timeout), check);
    } else if (membership_) {
      drain(core::after(timeout), check);
    }
  } catch (...) {
    // A handler that is stuck may be the very cause, so only the destructor waits for handlers.
    disconnect();
    throw;
  }
  if (!check.leaves_orphans() && !engine_->scheduler().has_ignored_tasks()) return leave();
  if (check.leaves_orphans())
    engine_->logger().log(LogLevel::warning, "{} shuts down without the functions that run for nobody",
                          options_.name);
  disconnect();
}

void Group::find_streams_with(std::function<void*(int)> find) { cuda_->find_streams_with(std::move(find)); }

Buffer Group::allocate(std::size_t size, Device device) {
  if (!device.is_cpu()) return cuda_->allocate(size, device.index);
  const bool can_share = std::find(transports_.begin(), transports_.end(), shm_) != transports_.end();
  std::optional<Buffer> shared = can_share ? shm_->allocate(size) : std::nullopt;
  return shared ? std::move(*shared) : engine_->pool().allocate(size);
}

AgentStats Group::stats() const {
  rpc::StatsByFunction calls;
  return stats(calls);
}

AgentStats Group::stats(rpc::StatsByFunction& calls) const {
  const core::Arena::Usage own = engine_->pool().usage();
  const transport::SharedMemory::Usage shared = shm_->usage();
  AgentStats stats{.kept_values = engine_->references().value_count(),
                   .held_bytes = own.used + shared.held,
                   .host_pool_bytes = own.idle,
                   .shared_pool_bytes = shared.made,
                   .cuda_pool_bytes = cuda_->pool_bytes()};
  engine_->scheduler().add_to(stats);
  peers_->add_to(stats, calls);
  return stats;
}

[[gnu::hot]] agents::PeerLinks& Group::peers() const {
  if (!joined_.load(std::memory_order_acquire))
    throw UsageError("this agent has not joined a group: call join first");
  return *peers_;
}

std::vector<Member> Group::members() const {
  peers();
  if (is_client() && !engine_->closing()) directory_->refresh();
  return roster_->members();
}

std::optional<int> Group::find(Peer peer) const {
  const agents::PeerLinks& known = peers();
  const std::int64_t rank = peer.named_ ? roster_->rank_named(peer.name_).value_or(-1) : peer.rank_;
  return known.knows(rank) ? std::optional(static_cast<int>(rank)) : std::nullopt;
}

[[gnu::hot]] int Group::rank_of(Peer peer) const {
  if (const std::optional<int> rank = find(peer)) return *rank;
  if (is_client() && !engine_->closing()) directory_->refresh();
  if (const std::optional<int> rank = find(peer)) return *rank;
  if (peer.named_)
    throw UsageError(fmt::format("no member of the group is named '{}'", core::escaped_name(peer.name_)));
  throw UsageError(options_.elastic
                       ? fmt::format("there is no rank {}: no member has had it so far", peer.rank_)
                       : fmt::format("there is no rank {}: the group has ranks 0 to {}", peer.rank_,
                                     options_.world_size - 1));
}

[[gnu::hot]] rpc::Engine::Callee Group::callee(Peer peer, const CallOptions& options) const {
  const int rank = rank_of(peer);
  if (engine_->closing()) throw UsageError("this agent has left its group, and can make no more calls");
  if (!options.retry) return {peers_->link_to(rank), {}, peer.subject_, nullptr, peer.is_actor_};
  const auto link = peers_->link_to(rank);
  return {link,
          [weak = std::weak_ptr(peers_), rank, link] {
            const auto peers = weak.lock();
            return peers ? peers->link_to(rank) : link;
          },
          peer.subject_, nullptr, peer.is_actor_};
}

Value Group::keep(const Value& value) const {
  peers();
  return engine_->references().keep(rank(), core::without_views(value));
}

Value Group::local(const Value& reference, Duration timeout) const {
  peers();
  rpc::References& references = engine_->references();
  const ReferenceBody& body = references.require_own(reference);
  if (body.id.owner != incarnation_)
    throw UsageError(fmt::format("the reference belongs to rank {}, and not to this agent: fetch its value",
                                 body.owner_rank));
  const std::optional<rpc::Outcome> outcome = references.await(body.id, timeout);
  if (!outcome)
    throw TimeoutError(fmt::format("the reference had no value after {:g} s", core::seconds(timeout)));
  if (outcome->failure) outcome->failure->raise("use of a reference");
  return outcome->value;
}

std::vector<Value> Group::collect(const Caller& caller, const std::string& what, std::vector<int> ranks,
                                  std::optional<int> root, const Value& own) const {
  peers();
  if (is_client()) throw UsageError("a client is no member, and can take no part in a " + what);
  if (engine_->closing())
    throw UsageError("this agent has left its group, and can take no part in a " + what);
  if (ranks.empty()) {
    if (options_.elastic)
      throw UsageError(fmt::format("in an elastic group, a {} must be given its ranks", what));
    ranks.resize(options_.world_size);
    std::iota(ranks.begin(), ranks.end(), 0);
  }
  std::ranges::sort(ranks);
  if (const auto twice = std::ranges::adjacent_find(ranks); twice != ranks.end())
    throw UsageError(fmt::format("the ranks of a {} have rank {} twice", what, *twice));
  for (const int each : ranks) rank_of(each);
  for (const int needed : {rank(), root.value_or(rank())}) {
    if (!std::ranges::binary_search(ranks, needed))
      throw UsageError(fmt::format("the ranks of a {} lack rank {}, which takes part", what, needed));
  }
  const Duration timeout = caller.options_.timeout.value_or(options_.call_timeout);
  const core::TraceScope waiting(engine_->tracer().get(), core::Category::wait, what);
  return collectives_->run(caller, {what, std::move(ranks), rank(), root, timeout}, own);
}

std::shared_ptr<agents::Authenticator> Group::make_authenticator(const agents::Secret& secret,
                                                                 std::string group_id) {
  agents::Credentials credentials{secret.token,
                                  std::move(group_id),
                                  options_.rank,
                                  {options_.credit_bytes, options_.limits, options_.heartbeat_timeout},
                                  incarnation_};
  auto authenticator =
      std::make_shared<agents::Authenticator>(engine_, loop_, std::move(credentials), secret.tls);
  const std::lock_guard lock(authenticators_mutex_);
  std::erase_if(authenticators_, [](const auto& each) { return each.expired(); });
  authenticators_.push_back(authenticator);
  return authenticator;
}

void Group::make_peers(std::shared_ptr<agents::Authenticator> authenticator, agents::Purpose purpose) {
  lanes_ = std::make_shared<agents::LaneBroker>(authenticator, tcp_, options_.heartbeat_timeout);
  peers_ = std::make_shared<agents::PeerLinks>(
      engine_, roster_, agents::Dialler(engine_, std::move(authenticator), transports_, purpose), lanes_,
      cuda_, options_);
  agents::enable_references(engine_, peers_, roster_, incarnation_, options_);
  agents::enable_flushing(*engine_);
}

void Group::trim() {
  shm_->trim();
  cuda_->trim();
  peers_->trim();
  is_client() ? directory_->tick() : collectives_->trim(peers_);
}

// Only rank 0's report tells the group's id, and the engine must run to fetch that.
void Group::connect() {
  const agents::Secret secret = agents::secret_for_joining(options_);
  const auto for_members = make_authenticator(secret, {});
  make_peers(for_members, agents::Purpose::client);
  peers_->introduce(-1, [this](int rank) { peers_->on_no_dial_back(rank, "a client takes no connections"); });
  engine_->start(loop_, [this] { trim(); });
  const wire::Report report = directory_->find_group(
      options_, *make_authenticator(secret, agents::observers_group_id(options_)), *tcp_);
  for_members->set_group_id(agents::group_id(
      "calls", {.master_port = options_.master_port, .job_id = report.job_id, .group = report.group}));
  directory_->follow(report, peers_, {engine_, for_members, transports_, agents::Purpose::observing});
  joined_.store(true, std::memory_order_release);
}

void Group::enter(core::Time deadline) {
  using agents::Purpose;
  // First, so that a port that is taken fails this agent before any member counts on it.
  if (options_.metrics_port != 0) metrics_ = std::make_unique<agents::MetricsEndpoint>(*this);
  const agents::Secret secret = agents::secret_for_joining(options_);
  const auto for_members = make_authenticator(secret, agents::group_id("calls", options_));
  make_peers(for_members, Purpose::calls);
  engine_->start(loop_, [this] { trim(); });
  // Control links carry little, and only TCP can tell a member that has exited from one that is cut off.
  Transports for_control = {tcp_};
  std::ranges::copy_if(transports_, std::back_inserter(for_control),
                       [&](const auto& each) { return each != tcp_; });
  const auto for_rendezvous = [this, secret](const std::string& nonce) {
    return make_authenticator(secret, agents::group_id("rendezvous" + nonce, options_));
  };
  agents::MembershipContext context{{options_, engine_, for_rendezvous_, for_rendezvous},
                                    std::make_shared<agents::EventQueue>(),
                                    *roster_,
                                    *peers_,
                                    {engine_, for_members, for_control, Purpose::control},
                                    {engine_, for_members, for_control, Purpose::roster}};

  const agents::MemberInfo self = listen(*for_members, context.events);
  agents::Joined joined = options_.rank == 0
                              ? agents::found_group(context.rendezvous, context.events, self, deadline)
                              : agents::enter_group(context, self, deadline);
  rank_ = context.rank = std::ranges::find(joined.members, incarnation_, &Member::incarnation)->rank;
  membership_ = std::make_unique<agents::Membership>(std::move(context), std::move(joined));
  for (const auto& [name, map] : options_.device_maps) {
    if (!options_.elastic && !roster_->rank_named(name))
      throw UsageError(fmt::format("device_maps names '{}', but no member of the group has that name", name));
  }
  if (const auto& tracer = engine_->tracer())
    tracer->start(rank(), options_.name, agents::make_sampler(*tracer));
  listen_for_observers(secret);
  membership_->start();
  joined_.store(true, std::memory_order_release);
  if (metrics_) metrics_->publish();
  peers_->serve();
  roster_->begin_announcing();
}

agents::MemberInfo Group::listen(agents::Authenticator& authenticator,
                                 const std::shared_ptr<agents::EventQueue>& events) {
  agents::MemberInfo self{{options_.rank, options_.name, incarnation_}};
  if (options_.dial_only) return self;
  const std::string host = agents::call_host(options_);
  for (const auto& transport : transports_) {
    const std::string name = transport->name();
    const bool in_range = (transport == tcp_ || name == transport::kTensorPipe || name == "ucx") &&
                          options_.port_range.first != 0;
    try {
      auto listener = agents::listen_on_first_free(
          authenticator, *transport, host, in_range ? agents::call_ports(options_) : agents::Ports{0},
          [this, peers = peers_, engine = engine_, events, name](agents::HandshakeResult result) {
            if (result.purpose == agents::Purpose::observing)
              return agents::answer_observer(*this, std::move(result));
            if (result.purpose != agents::Purpose::control && result.purpose != agents::Purpose::roster)
              return peers->admit(name, std::move(result));
            events->open(*engine, std::move(result));
          });
      if (!listener) continue;
      self.endpoints[name] = listener->endpoint();
      listeners_.push_back(std::move(listener));
    } catch (const std::exception& error) {
      if (in_range) throw JoinError(agents::describe_full_range(options_, error.what()));
      engine_->logger().log(LogLevel::warning, "peers cannot reach this agent over {}: {}", name,
                            error.what());
    }
  }
  if (self.endpoints.contains(tcp_->name())) listen_for_lanes(authenticator);
  return self;
}

void Group::listen_for_lanes(agents::Authenticator& authenticator) {
  const agents::Ports ports =
      options_.port_range.first != 0 ? agents::call_ports(options_) : agents::Ports{0};
  for (const std::string& host : agents::further_hosts(options_)) {
    listeners_.push_back(agents::listen_on_first_free(
        authenticator, *tcp_, host, ports,
        [lanes = lanes_](agents::HandshakeResult result) { lanes->admit(std::move(result)); }));
    lanes_->add_endpoint(listeners_.back()->endpoint());
  }
}

// A group runs just as well unobserved.
void Group::listen_for_observers(const agents::Secret& secret) {
  if (rank() != 0 || options_.dial_only) return;
  if (options_.port_range.last != 0 && options_.observer_port == 0) return;
  try {
    listeners_.push_back(agents::listen_on_first_free(
        *make_authenticator(secret, agents::observers_group_id(options_)), *tcp_, agents::call_host(options_),
        agents::observer_ports(options_),
        [this](agents::HandshakeResult result) { agents::answer_observer(*this, std::move(result)); }));
  } catch (const Error& error) {
    engine_->logger().log(options_.observer_port != 0 ? LogLevel::warning : LogLevel::info,
                          "clients, top and doctor cannot attach to this group: {}", error.what());
  }
}

// An elastic group waits for nobody, so this member only sees its own calls out. Two looks with the same
// activity prove that it was idle between them.
void Group::drain(core::Time deadline, agents::IdleCheck& check) {
  using namespace std::chrono_literals;
  listeners_.clear();
  engine_->dismiss_clients();
  std::optional<std::uint64_t> before;
  for (Backoff backoff(100us, 20ms);;) {
    const std::set<std::uint64_t> callers = peers_->drain();
    engine_->references().expect_makers_only_from(callers);
    const auto activity = callers.empty() ? check.activity() : std::nullopt;
    if (activity && activity == before) return;
    before = activity;
    if (core::Clock::now() >= deadline || core::Interruption::requested())
      throw TimeoutError("shutdown timed out: this rank still has calls in flight");
    std::this_thread::sleep_for(backoff.next());
  }
}

// An exit may ask more than once, and the wait must not start over.
void Group::flush_sends() noexcept {
  if (joined_.load(std::memory_order_acquire) && may_flush_)
    may_flush_ = agents::flush_sends(peers_->all_links(), rank());
}

void Group::disconnect() noexcept {
  metrics_.reset();
  listeners_.clear();
  membership_.reset();
  std::unique_lock lock(authenticators_mutex_);
  const auto authenticators = std::exchange(authenticators_, {});
  lock.unlock();
  for (const auto& each : authenticators) {
    if (const auto authenticator = each.lock()) authenticator->close();
  }
  engine_->close("this agent has left its group");
  if (engine_->tracer()) engine_->tracer()->finish();
}

void Group::leave() noexcept {
  disconnect();
  engine_->stop();
  loop_.stop();
  cuda_->close();
}

}  // namespace tensorcall::detail
