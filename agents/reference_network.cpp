#include "agents/reference_network.h"

#include <algorithm>

namespace tensorcall::agents {
namespace {

using rpc::Delivery;
using rpc::Presence;

// A reference may be kept for long, and must not keep the agent's threads and descriptors.
class GroupNetwork final : public rpc::References::Network {
 public:
  GroupNetwork(rpc::Scheduler& scheduler, std::weak_ptr<PeerLinks> peers, std::weak_ptr<const Roster> roster)
      : scheduler_(scheduler.weak_from_this()), peers_(std::move(peers)), roster_(std::move(roster)) {}

  Presence presence_of(std::uint64_t incarnation) override {
    const auto roster = roster_.lock();
    const std::optional<MemberState> state = roster ? roster->state_of(incarnation) : std::nullopt;
    if (state) return *state == MemberState::present ? Presence::present : Presence::absent;
    const auto peers = peers_.lock();
    return peers ? peers->presence_of_client(incarnation) : Presence::unknown;
  }

  // Heartbeats end it if the owner is silent. A deadline would only repeat it while the owner is busy.
  void send(const rpc::HolderTable::Batch& batch, std::function<void(Delivery)> on_end) override {
    const auto peers = peers_.lock();
    if (!peers || !peers->knows(batch.owner_rank)) return on_end(Delivery::failed);
    const auto link = peers->link_to(batch.owner_rank);
    const Value claims = batch.claims.encode();
    const auto started = link->engine().call({link}, detail::CallStyle::async, rpc::kClaim, {&claims, 1},
                                             {.timeout = kNoTimeout});
    const auto call = detail::Ref<rpc::Call>::to(static_cast<rpc::Call&>(*started));
    call->on_end(detail::make_task([call, on_end = std::move(on_end), owner = batch.claims.owner] {
      on_end(delivery_of(*call, owner));
    }));
  }

  void post(std::unique_ptr<rpc::Task> task) noexcept override {
    const auto scheduler = scheduler_.lock();
    scheduler ? scheduler->post(std::move(task)) : task->run();
  }

  void post_urgent(std::unique_ptr<rpc::Task> task) noexcept override {
    if (const auto scheduler = scheduler_.lock()) scheduler->post_urgent(std::move(task));
  }

 private:
  static Delivery delivery_of(rpc::Call& call, std::uint64_t owner) {
    try {
      return call.take() == Value(true) ? Delivery::done : Delivery::pointless;
    } catch (const Error&) {
      const bool is_leaving =
          call.link->peer_incarnation() == owner && call.link->liveness().peer_is_leaving();
      return is_leaving ? Delivery::pointless : Delivery::failed;
    }
  }

  const std::weak_ptr<rpc::Scheduler> scheduler_;
  const std::weak_ptr<PeerLinks> peers_;
  const std::weak_ptr<const Roster> roster_;
};

class Fetch final : public detail::Handler {
 public:
  void invoke(detail::Values& arguments, detail::Invocation& invocation) override {
    if (arguments.size() != 1) detail::throw_wrong_count(1, arguments.size());
    const Value& value = arguments[0];
    try {
      if (value.kind() != Value::Kind::object) return invocation.reply(value, detail::Guard::none);
      detail::ValueAccess::body<detail::ObjectBody>(value).fetch(invocation);
    } catch (const SerializationError& error) {
      throw rpc::Failure{rpc::Failure::Kind::serialization, error.what()};
    }
  }
};

}  // namespace

void enable_references(const std::shared_ptr<rpc::Engine>& engine, const std::shared_ptr<PeerLinks>& peers,
                       const std::shared_ptr<const Roster>& roster, std::uint64_t incarnation,
                       const Options& options) {
  const double silence = core::seconds(options.heartbeat_timeout) + core::seconds(*options.eviction_timeout);
  const auto references =
      std::make_shared<rpc::References>(incarnation, static_cast<int>(std::clamp(silence, 5.0, 3600.0)),
                                        std::make_unique<GroupNetwork>(engine->scheduler(), peers, roster));
  engine->count_with(references);
  const auto claim = [references](const Bytes& claims) {
    return references->apply(rpc::Claims::decode(claims));
  };
  engine->registry().add(rpc::kClaim, detail::make_handler(claim), {});
  engine->registry().add(detail::kFetch, std::make_unique<Fetch>(), {});
}

}  // namespace tensorcall::agents
