#include "agents/relay/relay.h"

#include <algorithm>

#include "agents/config/addresses.h"
#include "serde/bytes/byte_io.h"
#include "transport/parts.h"

namespace tensorcall::agents {
namespace {

constexpr Duration kRelayTick = std::chrono::milliseconds(100);

std::string machine_by_address(const MemberInfo& member) {
  if (!member.can_be_dialled()) return {};
  if (const auto tcp = member.endpoints.find("tcp"); tcp != member.endpoints.end()) return tcp->second.host;
  const auto other = std::ranges::find_if(member.endpoints, [](auto& each) { return each.first != "shm"; });
  return other != member.endpoints.end() ? other->second.host : std::string();
}

// Forgets the entries for which `goes_on` is false. Neither that nor a destructor runs under the lock.
template <class Table, class GoesOn>
void sweep(std::mutex& mutex, Table& table, GoesOn goes_on) {
  std::unique_lock lock(mutex);
  const Table entries = table;
  lock.unlock();
  for (const auto& [key, entry] : entries) {
    if (goes_on(*entry)) continue;
    const std::lock_guard held(mutex);
    if (const auto found = table.find(key); found != table.end() && found->second == entry)
      table.erase(found);
  }
}

}  // namespace

// It needs the link that its call came on, since the root may be a client.
class Relay::Follow final : public detail::Handler {
 public:
  explicit Follow(Relay& owner) noexcept : owner_(owner) {}

  void invoke(detail::Values& arguments, detail::Invocation& invocation) override {
    if (arguments.size() != 4) detail::throw_wrong_count(4, arguments.size());
    const auto number = [&](std::size_t i) { return arguments[i].as<std::uint64_t>(); };
    owner_.copy_of({number(0), number(1)})
        ->add_follower(detail::Ref<rpc::Answer>::to(static_cast<rpc::Answer&>(invocation)), number(2),
                       number(3));
  }

 private:
  Relay& owner_;
};

Relay::Relay(rpc::Engine& engine, const Roster& roster, std::uint64_t incarnation, relay::FindLink find_link)
    : engine_(engine),
      roster_(roster),
      incarnation_(incarnation),
      find_link_(std::move(find_link)),
      locate_(machine_by_address) {
  const auto serve = [&](std::string_view function, auto handler) {
    engine.registry().add(function, detail::make_handler(handler), {});
  };
  engine.relay_with([this](const rpc::RelayedRequest& request) { on_request(request); });
  engine.registry().add(relay::kFollow, std::make_unique<Follow>(*this), {});
  serve(relay::kChunk,
        [this](std::uint64_t origin, std::uint64_t number, std::size_t index, const Bytes& bytes) {
          return on_chunk({origin, number}, index, bytes);
        });
  serve(relay::kDone, [this](std::uint64_t root, std::uint64_t number) { on_done(root, number); });
  serve(relay::kPing, [] {});
}

// A second attempt could not count on anybody still having the value.
Relay::Calls Relay::call_all(Callees callees, std::string_view function, const rpc::Encoded& arguments,
                             const CallOptions& options) {
  const std::uint64_t bytes = options.retry ? 0 : relayable_bytes(arguments.frame);
  const relay::Route route = bytes != 0 ? relay::Route::plan(machines_of(callees), bytes) : relay::Route();
  Calls calls(callees.size());
  if (!route.stops.empty()) {
    Started started = start(route, callees, function, arguments, options);
    calls = std::move(started.calls);
    // Their memory may go with a future.
    if (std::ranges::any_of(arguments.frame.parts, [](const auto& part) { return part.buffer.is_view(); }))
      started.upload->end_borrow();
  }
  for (std::size_t i = 0; i != calls.size(); ++i) {
    if (!calls[i])
      calls[i] = engine_.call(std::move(callees[i]), detail::CallStyle::async, function, arguments, options);
  }
  return calls;
}

std::vector<std::string> Relay::machines_of(const Callees& callees) const {
  const auto machine_of = [&](std::optional<int> rank) {
    const std::optional<MemberInfo> member = rank ? roster_.find(*rank) : std::nullopt;
    return member && member->is_present() ? locate_(*member) : std::string();
  };
  const std::string own = machine_of(roster_.rank_of_incarnation(incarnation_));
  // Nobody dials a client or a member behind NAT, so the roster does not tell its machine.
  const std::vector<std::string> own_names = own.empty() ? outward_addresses() : std::vector{own};
  std::vector<std::string> machines;
  machines.reserve(callees.size());
  for (const auto& callee : callees) {
    std::string machine = callee.link->closed() ? std::string() : machine_of(callee.link->peer_rank());
    if (std::ranges::count(own_names, machine) != 0 || is_loopback(machine)) machine.clear();
    machines.push_back(std::move(machine));
  }
  return machines;
}

// A gift may be handed to a peer on this machine, which would change it while it is being relayed.
std::uint64_t Relay::relayable_bytes(const Frame& frame) noexcept {
  const bool has_gift = std::ranges::any_of(frame.parts, [](const Frame::Part& part) {
    return part.buffer.storage() != nullptr && part.buffer.storage()->offered();
  });
  const std::uint64_t bytes = frame.size() - frame.head.size();
  return has_gift || core::has_device_parts(frame) || bytes < relay::Route::kFewestBytes ? 0 : bytes;
}

Relay::Started Relay::start(const relay::Route& route, const Callees& callees, std::string_view function,
                            const rpc::Encoded& arguments, const CallOptions& options) {
  // Values whose calls have failed must not pile up between ticks.
  sweep(mutex_, uploads_, [](relay::Upload& upload) { return upload.tick(); });
  const Frame& frame = arguments.frame;
  relay::Manifest manifest{.bytes = frame.size() - frame.head.size(), .chunk_bytes = route.chunk_bytes};
  transport::for_each_buffer(frame,
                             [&](auto /*parts*/, std::size_t size) { manifest.sizes.push_back(size); });
  const auto copy = std::make_shared<relay::Copy>(incarnation_);
  copy->open_as_root({engine_.pool(), frame.parts, route.chunk_bytes, true});

  Lock lock(mutex_);
  const std::uint64_t root = manifest.root_number = next_number_;
  next_number_ += 1 + route.stops.size();
  Started started{Calls(callees.size()), std::make_shared<relay::Upload>(copy, root, route.stops.size())};
  copies_[{incarnation_, root}] = copy;
  uploads_[root] = started.upload;
  keep_ticking(std::move(lock));

  std::size_t next = 0;
  try {
    for (; next != route.stops.size(); ++next) {
      const relay::Route::Stop& stop = route.stops[next];
      manifest.id = {incarnation_, root + 1 + next};
      manifest.followers = stop.followers;
      manifest.sources.clear();
      for (const std::size_t source : stop.sources)
        manifest.sources.push_back(
            {callees[route.stops[source].target].link->peer_rank(), root + 1 + source});
      rpc::Encoded request{arguments.preamble, {.head = frame.head}, arguments.references};
      request.frame.parts.push_back({manifest.encode()});
      request.relayed_bytes = frame.size() - request.frame.size();
      request.preamble.body_bytes -= request.relayed_bytes;
      request.preamble.flags |= serde::Preamble::kRelayed;
      auto& call = started.calls[stop.target];
      call = engine_.call(callees[stop.target], detail::CallStyle::async, function, request, options);
      started.upload->on_call(manifest.id.number, detail::Ref<rpc::Call>::to(static_cast<rpc::Call&>(*call)));
    }
  } catch (...) {
    for (; next != route.stops.size(); ++next) started.upload->on_done(root + 1 + next);
    started.upload->end_borrow();
    throw;
  }
  return started;
}

std::size_t Relay::size() {
  const Lock lock(mutex_);
  return copies_.size() + downloads_.size() + uploads_.size();
}

void Relay::on_request(const rpc::RelayedRequest& request) try {
  relay::Manifest manifest = relay::Manifest::decode(request.manifest);
  const relay::CopyId id = manifest.id;
  auto copy = open_copy(manifest, request.head_bytes);
  const auto download =
      std::make_shared<relay::Download>(request, std::move(manifest), std::move(copy), find_link_, silent_);
  Lock lock(mutex_);
  downloads_[id] = download;
  keep_ticking(std::move(lock));
  download->start();
} catch (const SerializationError& error) {
  request.link->incoming().relayed().refuse(request.id, {rpc::Failure::Kind::serialization, error.what()});
} catch (const std::exception& error) {
  request.link->incoming().relayed().refuse(request.id, {rpc::Failure::Kind::overloaded, error.what()});
}

std::shared_ptr<relay::Copy> Relay::open_copy(const relay::Manifest& manifest, std::uint64_t head_bytes) {
  std::shared_ptr<relay::Copy> copy = copy_of(manifest.id);
  Frame::Parts parts;
  try {
    engine_.intake().check(head_bytes, manifest.sizes.size(),
                           serde::saturating_add(head_bytes, manifest.bytes));
    for (const std::uint64_t size : manifest.sizes) parts.push_back({engine_.pool().allocate(size)});
  } catch (...) {
    copy->close("it cannot take the value");
    throw;
  }
  const relay::Chunks chunks(engine_.pool(), std::move(parts), manifest.chunk_bytes, false);
  if (copy->open(chunks, manifest.followers)) return copy;
  // Its followers came long ago, and have been sent away.
  copy = std::make_shared<relay::Copy>(manifest.id.origin);
  copy->open(chunks, 0);
  const Lock lock(mutex_);
  copies_[manifest.id] = copy;
  return copy;
}

bool Relay::on_chunk(relay::CopyId id, std::size_t index, const Bytes& bytes) {
  Lock lock(mutex_);
  const auto found = downloads_.find(id);
  const auto download = found != downloads_.end() ? found->second : nullptr;
  lock.unlock();
  return download && download->on_chunk(index, bytes);
}

void Relay::on_done(std::uint64_t root_number, std::uint64_t number) {
  Lock lock(mutex_);
  const auto found = uploads_.find(root_number);
  const auto upload = found != uploads_.end() ? found->second : nullptr;
  lock.unlock();
  if (upload) upload->on_done(number);
}

std::shared_ptr<relay::Copy> Relay::copy_of(relay::CopyId id) {
  Lock lock(mutex_);
  std::shared_ptr<relay::Copy>& entry = copies_[id];
  if (!entry) entry = std::make_shared<relay::Copy>(id.origin);
  std::shared_ptr<relay::Copy> copy = entry;
  keep_ticking(std::move(lock));
  return copy;
}

void Relay::keep_ticking(Lock lock) {
  if (std::exchange(is_ticking_, true)) return;
  lock.unlock();
  engine_.run_at(core::after(kRelayTick), detail::make_task([this] { tick(); }));
}

// The last one runs when the engine closes, and frees everything.
void Relay::tick() {
  const bool is_closing = engine_.closing();
  sweep(mutex_, uploads_, [&](relay::Upload& upload) { return upload.tick() && !is_closing; });
  sweep(mutex_, downloads_, [&](relay::Download& download) { return !is_closing && download.tick(); });
  sweep(mutex_, copies_, [&, now = core::Clock::now()](relay::Copy& copy) {
    if (is_closing) copy.close("it has left its group");
    return !is_closing && copy.tick(now);
  });
  Lock lock(mutex_);
  is_ticking_ = false;
  if (!is_closing && !(copies_.empty() && downloads_.empty() && uploads_.empty()))
    keep_ticking(std::move(lock));
}

}  // namespace tensorcall::agents
