#include "agents/membership/event_queue.h"

#include <algorithm>

#include <fmt/core.h>

#include "agents/config/validate_options.h"
#include "core/os/interruption.h"

namespace tensorcall::agents {
namespace {

using namespace std::chrono_literals;

constexpr Duration kFarewell = 2s;

}  // namespace

// A malformed message throws, which closes its link.
LinkPtr EventQueue::open(rpc::Engine& engine, HandshakeResult result) {
  const auto deliver = [weak = weak_from_this()](Event event) {
    if (const auto self = weak.lock()) self->put(std::move(event));
  };
  const ControlPeer control_peer{result.incarnation, result.connection->remote_host(),
                                 result.purpose == Purpose::roster};
  const auto on_open = [deliver, control_peer](rpc::Link& link) {
    deliver({.from = link.shared_from_this(), .opened = control_peer});
  };
  const auto on_message = [deliver](rpc::Link& link, std::string bytes) {
    Event event{.from = link.shared_from_this(), .message = decode_control(bytes)};
    event.bytes = std::move(bytes);
    deliver(std::move(event));
  };
  const auto on_close = [deliver](rpc::Link& link, std::string reason) {
    deliver({.from = link.shared_from_this(), .closed = std::move(reason)});
  };
  auto link =
      engine.add_link(fmt::format("rank {}", result.rank), result.rank, {on_open, on_message, on_close});
  link->attach(std::move(result.connection), result.peer_limits);
  return link;
}

void EventQueue::post(std::function<void()> task) { put({.task = std::move(task)}); }

void EventQueue::close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  const auto dropped = std::exchange(events_, {});
  lock.unlock();
}

std::optional<Event> EventQueue::take(core::Time deadline, const LinkPtr& only) {
  std::optional<Event> event;
  core::Interruption::wait(deadline, [&](core::Time until) {
    std::unique_lock lock(mutex_);
    const auto take_one = [&] {
      const auto found = std::find_if(events_.begin(), events_.end(),
                                      [&](const Event& each) { return !only || each.from == only; });
      if (found == events_.end()) return false;
      event = std::move(*found);
      events_.erase(found);
      return true;
    };
    if (until != core::kNever) return delivered_.wait_until(lock, until, take_one);
    // Built for a glibc before 2.30, a timed wait converts to the system's clock, where kNever overflows.
    delivered_.wait(lock, take_one);
    return true;
  });
  return event;
}

void EventQueue::put_back(std::vector<Event> events) {
  const std::lock_guard lock(mutex_);
  events_.insert(events_.begin(), std::move_iterator(events.begin()), std::move_iterator(events.end()));
}

// One that comes meanwhile is told the same.
void EventQueue::dismiss(std::set<LinkPtr> links, const wire::Control& message) {
  for (const LinkPtr& link : links) send(*link, message);
  const core::Time deadline = core::after(kFarewell);
  while (!links.empty()) {
    const std::optional<Event> event = take(deadline);
    if (!event) return;
    if (event->closed) {
      links.erase(event->from);
    } else if (event->message.__isset.join && links.insert(event->from).second) {
      send(*event->from, message);
    }
  }
}

void EventQueue::put(Event event) {
  const std::lock_guard lock(mutex_);
  if (closed_) return;
  events_.push_back(std::move(event));
  delivered_.notify_one();
}

void send(rpc::Link& link, const wire::Control& message) { link.send_control(encode_control(message)); }

wire::Control refusal(const std::string& reason, bool timed_out) {
  wire::Refusal body;
  body.reason = reason;
  body.timed_out = timed_out;
  return control(&wire::Control::__set_refusal, body);
}

wire::Member to_wire(const MemberInfo& info) {
  wire::Member member;
  member.rank = info.rank;
  member.name = info.name;
  member.incarnation = static_cast<std::int64_t>(info.incarnation);
  member.state = static_cast<std::int32_t>(info.state);
  member.behind_nat = info.behind_nat;
  for (const auto& [transport, endpoint] : info.endpoints) {
    wire::Address& address = member.addresses.emplace_back();
    address.transport = transport;
    address.host = endpoint.host;
    address.port = endpoint.port;
  }
  return member;
}

MemberInfo from_wire(const wire::Member& member) {
  if (member.rank < 0 || member.rank >= kMaxWorldSize)
    throw SerializationError(fmt::format("the peer speaks of a member with rank {}", member.rank));
  MemberInfo info{{member.rank, member.name, static_cast<std::uint64_t>(member.incarnation)}};
  info.state = member.state == wire::MemberState::PRESENT ? MemberState::present
               : member.state == wire::MemberState::LEFT  ? MemberState::left
                                                          : MemberState::lost;
  info.behind_nat = member.behind_nat;
  for (const wire::Address& address : member.addresses)
    info.endpoints[address.transport] = {address.host, static_cast<std::uint16_t>(address.port)};
  return info;
}

std::vector<MemberInfo> from_wire(const wire::Roster& roster) {
  std::vector<MemberInfo> members;
  members.reserve(roster.members.size());
  for (const wire::Member& member : roster.members) members.push_back(from_wire(member));
  return members;
}

}  // namespace tensorcall::agents
