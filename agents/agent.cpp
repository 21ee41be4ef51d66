#include <algorithm>

#include <tensorcall/agent.h>

#include "agents/group.h"
#include "agents/relay/relay.h"

namespace tensorcall {
namespace {

void refuse_destination(const CallOptions& options, const char* what) {
  if (!options.into.is_none())
    throw UsageError(std::string("`into` is for the result of one call or fetch, and not for ") + what);
}

}  // namespace

detail::Group& Caller::group() const {
  lineage_.require_own_process();
  return *group_;
}

Caller Caller::with_options(const CallOptions& options) const {
  lineage_.require_own_process();
  if (options.timeout && *options.timeout <= Duration::zero()) {
    throw UsageError("a call's timeout must be positive; tc::kNoTimeout means none");
  }
  if (options.retry) agents::require_valid(*options.retry);
  rpc::check_destination(options.into);
  Caller caller = *this;
  if (options.retry) caller.options_.retry = options.retry;
  if (options.timeout) caller.options_.timeout = options.timeout;
  if (options.mode) caller.options_.mode = options.mode;
  if (!options.into.is_none()) caller.options_.into = options.into;
  return caller;
}

[[gnu::hot]] detail::Ref<detail::Pending> Caller::start(detail::CallStyle style, Peer peer,
                                                        std::string_view function,
                                                        std::span<const Value> arguments) const {
  detail::Group& own = group();
  return own.engine().call(own.callee(peer, options_), style, function, arguments, options_);
}

detail::Ref<detail::ItemSource> Caller::start_stream(Peer peer, std::string_view function,
                                                     std::span<const Value> arguments) const {
  detail::Group& own = group();
  refuse_destination(options_, "a stream");
  return own.engine().stream(own.callee(peer, options_), function, arguments, options_);
}

// A peer that is unknown fails it before any call has been made.
std::vector<detail::Ref<detail::Pending>> Caller::start_all(const std::vector<Peer>& peers,
                                                            std::string_view function,
                                                            std::span<const Value> arguments) const {
  detail::Group& own = group();
  refuse_destination(options_, "call_all");
  for (const Peer& peer : peers) own.rank_of(peer);
  const rpc::Encoded encoded = own.engine().encode(arguments, options_);
  agents::Relay::Callees callees;
  callees.reserve(peers.size());
  for (const Peer& peer : peers) callees.push_back(own.callee(peer, options_));
  return own.relay().call_all(std::move(callees), function, encoded, options_);
}

Reference Caller::start_remote(Peer peer, std::string_view function, std::span<const Value> arguments) const {
  detail::Group& own = group();
  return own.engine().remote(own.callee(peer, options_), function, arguments, options_).as<Reference>();
}

void Caller::barrier(const std::vector<int>& ranks) const {
  refuse_destination(options_, "a collective");
  group().collect(*this, "barrier", ranks, ranks.empty() ? 0 : std::ranges::min(ranks), {});
}

Value Caller::broadcast_value(const Value& value, Peer root, const std::vector<int>& ranks) const {
  refuse_destination(options_, "a collective");
  const int rank = group().rank_of(root);
  return std::move(
      group().collect(*this, "broadcast from rank " + std::to_string(rank), ranks, rank, value)[0]);
}

std::vector<Value> Caller::gather_values(const Value& value, const std::vector<int>& ranks) const {
  refuse_destination(options_, "a collective");
  return group().collect(*this, "gather", ranks, std::nullopt, value);
}

ProcessGroupAgent::ProcessGroupAgent(Options options)
    : ProcessGroupAgent(std::make_unique<detail::Group>(std::move(options))) {}

ProcessGroupAgent::ProcessGroupAgent(std::unique_ptr<detail::Group> group)
    : Caller(group.get()), owned_(std::move(group)) {}

ProcessGroupAgent::~ProcessGroupAgent() { detail::Group::end(owned_, lineage_); }

void ProcessGroupAgent::add_handler(std::string_view name, std::unique_ptr<detail::Handler> handler,
                                    const ServeOptions& options) {
  group().serve(name, std::move(handler), options);
}

void ProcessGroupAgent::watch_members(std::function<void(const MemberChange&)> callback) {
  if (!callback) throw UsageError("watch_members needs a callback");
  group().roster().watch(std::move(callback));
}

void ProcessGroupAgent::join() { group().join(); }
void ProcessGroupAgent::shutdown(Duration timeout) { group().shutdown(timeout); }

Tensor ProcessGroupAgent::allocate(const Shape& shape, DType dtype) {
  return allocate(shape, dtype, Device::cpu());
}

Tensor ProcessGroupAgent::allocate(const Shape& shape, DType dtype, Device device) {
  return {group().allocate(detail::byte_size(shape, dtype), device), dtype, shape};
}

Reference ProcessGroupAgent::keep_value(const Value& value) { return group().keep(value).as<Reference>(); }

Value ProcessGroupAgent::local_value(const Reference& reference) const {
  return group().local(reference, group().options().call_timeout);
}

int ProcessGroupAgent::rank() const noexcept { return group_->rank(); }
int ProcessGroupAgent::world_size() const noexcept {
  // In a forked child, the roster's lock may be held for good.
  return lineage_.forked() ? group_->options().world_size : group_->world_size();
}
const std::string& ProcessGroupAgent::name() const noexcept { return group_->options().name; }
const Options& ProcessGroupAgent::options() const noexcept { return group_->options(); }

int ProcessGroupAgent::rank_of(Peer peer) const { return group().rank_of(peer); }
std::string ProcessGroupAgent::name_of(Peer peer) const { return group().name_of(peer); }
std::vector<Member> ProcessGroupAgent::members() const { return group().members(); }
PeerStats ProcessGroupAgent::stats(Peer peer) const { return group().peers().stats(rank_of(peer)); }

AgentStats ProcessGroupAgent::stats() const {
  group().peers();
  return group_->stats();
}

}  // namespace tensorcall
