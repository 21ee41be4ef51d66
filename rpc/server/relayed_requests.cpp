#include "rpc/server/relayed_requests.h"

#include "rpc/engine.h"
#include "rpc/message/deadline.h"
#include "serde/bytes/byte_io.h"

namespace tensorcall::rpc {

bool RelayedRequests::is_awaited(std::uint64_t id) noexcept {
  bool is_awaited = false;
  link_.locked([&] { is_awaited = waiting_.contains(id); });
  return is_awaited;
}

void RelayedRequests::complete(std::uint64_t id, Frame::Parts parts) noexcept {
  link_.locked([&] {
    const auto found = waiting_.extract(id);
    if (!found) return;
    auto& [preamble, frame, charge, deadline] = found.mapped();
    frame.parts = std::move(parts);
    preamble.flags &= ~serde::Preamble::kRelayed;
    preamble.body_bytes = frame.size() - sizeof preamble - preamble.extension_bytes;
    set_time_left(preamble, core::time_until(deadline));
    link_.incoming().on_request(preamble, frame);
  });
}

void RelayedRequests::refuse(std::uint64_t id, const Failure& failure) noexcept {
  link_.locked([&] {
    if (!drop(id)) return;
    serde::Preamble preamble{.kind = serde::Kind::failure, .id = id};
    Frame frame;
    encode_failure(failure, link_.peer_intake().limits.max_message_bytes, preamble, frame);
    frame.ticket = link_.incoming().next_ticket();
    link_.transmit(preamble, frame, false);
  });
}

void RelayedRequests::on_request(const serde::Preamble& preamble, Frame& frame) {
  Engine& engine = link_.engine();
  if (preamble.kind != serde::Kind::request || frame.parts.size() != 1 || core::has_device_parts(frame) ||
      waiting_.contains(preamble.id) || !engine.fetch_relayed()) {
    serde::refuse("the peer sent a malformed relayed request");
  }
  RelayedRequest request{link_.shared_from_this(), preamble.id, core::after(time_left_in(preamble)),
                         frame.head.size(), frame.parts[0].buffer};
  const auto bytes = serde::Cursor(request.manifest.bytes()).read<std::uint64_t>();
  frame.parts.clear();
  const std::uint64_t charge = charge_for(frame) + bytes;
  waiting_.emplace(preamble.id, Waiting{preamble, std::move(frame), charge, request.deadline});
  engine.scheduler().post_urgent(detail::make_task(
      [&engine, request = std::move(request)]() mutable { engine.fetch_relayed()(std::move(request)); }));
}

// Its sender holds its references until they are acknowledged.
bool RelayedRequests::drop(std::uint64_t id) {
  const auto found = waiting_.extract(id);
  if (!found) return false;
  auto& [preamble, frame, charge, deadline] = found.mapped();
  if (preamble.extension_bytes != 0)
    link_.references().receive(serde::Kind::request_references_held, preamble, frame);
  link_.incoming().on_withdrawal(id, share_of(link_.engine().credit_bytes(), charge));
  return true;
}

}  // namespace tensorcall::rpc
