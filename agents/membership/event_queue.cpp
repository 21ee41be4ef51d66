#include "agents/membership/event_queue.h"

#include <algorithm>

#include <fmt/core.h>

#include "agents/config/validate_options.h"
#include "core/os/interruption.h"
#include "serde/control/control.h"

namespace tensorcall::agents {
namespace {

using namespace std::chrono_literals;

constexpr Duration kFarewell = 2s;

}  // namespace

// A malformed message throws, which closes its link.
LinkPtr Mailbox::open(rpc::Engine& engine, Admission admission) {
  const auto deliver = [weak = weak_from_this()](Letter letter) {
    if (const auto self = weak.lock()) self->put(std::move(letter));
  };
  const Correspondent correspondent{admission.incarnation, admission.connection->remote_host()};
  const auto on_open = [deliver, correspondent](rpc::Link& link) {
    deliver({.from = link.shared_from_this(), .opened = correspondent});
  };
  const auto on_message = [deliver](rpc::Link& link, const std::string& bytes) {
    deliver({.from = link.shared_from_this(),
             .message = serde::from_thrift<wire::Control>(std::as_bytes(std::span(bytes)))});
  };
  const auto on_close = [deliver](rpc::Link& link, std::string reason) {
    deliver({.from = link.shared_from_this(), .closed = std::move(reason)});
  };
  auto link = engine.add_link(fmt::format("rank {}", admission.rank), admission.rank,
                              {on_open, on_message, on_close});
  link->attach(std::move(admission.connection), admission.terms);
  return link;
}

void Mailbox::post(std::function<void()> errand) { put({.errand = std::move(errand)}); }

void Mailbox::close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  const auto dropped = std::exchange(letters_, {});
  lock.unlock();
}

std::optional<Letter> Mailbox::take(core::Time deadline, const LinkPtr& only) {
  std::optional<Letter> letter;
  core::Interruption::wait(deadline, [&](core::Time until) {
    std::unique_lock lock(mutex_);
    return delivered_.wait_until(lock, until, [&] {
      const auto found = std::find_if(letters_.begin(), letters_.end(),
                                      [&](const Letter& each) { return !only || each.from == only; });
      if (found == letters_.end()) return false;
      letter = std::move(*found);
      letters_.erase(found);
      return true;
    });
  });
  return letter;
}

// One that comes meanwhile is told the same.
void Mailbox::dismiss(std::set<LinkPtr> links, const wire::Control& message) {
  for (const LinkPtr& link : links) send(*link, message);
  const core::Time deadline = core::after(kFarewell);
  while (!links.empty()) {
    const std::optional<Letter> letter = take(deadline);
    if (!letter) return;
    if (letter->closed) {
      links.erase(letter->from);
    } else if (letter->message.__isset.join && links.insert(letter->from).second) {
      send(*letter->from, message);
    }
  }
}

void Mailbox::put(Letter letter) {
  const std::lock_guard lock(mutex_);
  if (closed_) return;
  letters_.push_back(std::move(letter));
  delivered_.notify_one();
}

void send(rpc::Link& link, const wire::Control& message) { link.send_control(serde::to_thrift(message)); }

wire::Control refusal(const std::string& reason, bool timed_out) {
  wire::Refusal body;
  body.reason = reason;
  body.timed_out = timed_out;
  return control(&wire::Control::__set_refusal, body);
}

wire::Member to_wire(const Listing& listing) {
  wire::Member member;
  member.rank = listing.rank;
  member.name = listing.name;
  member.incarnation = static_cast<std::int64_t>(listing.incarnation);
  member.standing = static_cast<std::int32_t>(listing.standing);
  member.behind_nat = listing.behind_nat;
  for (const auto& [transport, endpoint] : listing.endpoints) {
    wire::Address& address = member.addresses.emplace_back();
    address.transport = transport;
    address.host = endpoint.host;
    address.port = endpoint.port;
  }
  return member;
}

Listing from_wire(const wire::Member& member) {
  if (member.rank < 0 || member.rank >= kMaxWorldSize)
    throw SerializationError(fmt::format("the peer speaks of a member with rank {}", member.rank));
  Listing listing{{member.rank, member.name, static_cast<std::uint64_t>(member.incarnation)}};
  listing.standing = member.standing == wire::Standing::PRESENT ? Standing::present
                     : member.standing == wire::Standing::LEFT  ? Standing::left
                                                                : Standing::lost;
  listing.behind_nat = member.behind_nat;
  for (const wire::Address& address : member.addresses)
    listing.endpoints[address.transport] = {address.host, static_cast<std::uint16_t>(address.port)};
  return listing;
}

}  // namespace tensorcall::agents
