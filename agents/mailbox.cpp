#include "agents/mailbox.h"

#include <fmt/core.h>

#include "core/interruption.h"
#include "serde/control.h"

namespace tensorcall::agents {

std::shared_ptr<rpc::Link> Mailbox::open(rpc::Engine& engine, Admission admission) {
  const auto deliver = [weak = weak_from_this()](bool closed) {
    return [weak, closed](rpc::Link& link, std::string text) {
      const auto self = weak.lock();
      if (!self) return;
      const std::lock_guard lock(self->mutex_);
      self->letters_.push_back({link.shared_from_this(), closed, std::move(text)});
      self->delivered_.notify_one();
    };
  };
  auto link = engine.add_link(fmt::format("rank {}", admission.rank), {deliver(false), deliver(true)});
  link->attach(std::move(admission.connection), admission.terms);
  return link;
}

std::optional<Letter> Mailbox::take(core::Time deadline) {
  const bool delivered = core::Interruption::wait(deadline, [&](core::Time until) {
    std::unique_lock lock(mutex_);
    return delivered_.wait_until(lock, until, [&] { return !letters_.empty(); });
  });
  if (!delivered) return std::nullopt;
  std::unique_lock lock(mutex_);
  Sealed sealed = std::move(letters_.front());
  letters_.pop_front();
  lock.unlock();
  if (sealed.closed) return Letter{std::move(sealed.from), std::move(sealed.text)};
  return Letter{
      std::move(sealed.from), {}, serde::from_thrift<wire::Control>(std::as_bytes(std::span(sealed.text)))};
}

void send(rpc::Link& link, const wire::Control& message) { link.send_control(serde::to_thrift(message)); }

wire::Member to_wire(int rank, const Member& member) {
  wire::Member result;
  result.rank = rank;
  result.name = member.name;
  for (const auto& [transport, endpoint] : member.endpoints) {
    wire::Address& address = result.addresses.emplace_back();
    address.transport = transport;
    address.host = endpoint.host;
    address.port = endpoint.port;
  }
  return result;
}

Member from_wire(const wire::Member& member) {
  Member result{member.name};
  for (const wire::Address& address : member.addresses) {
    result.endpoints[address.transport] = {address.host, static_cast<std::uint16_t>(address.port)};
  }
  return result;
}

}  // namespace tensorcall::agents
