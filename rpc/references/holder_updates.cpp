#include "rpc/references/holder_updates.h"

#include "serde/control/control.h"
#include "serde/control_types.h"

namespace tensorcall::rpc {

Claims Claims::decode(const Bytes& bytes) {
  const auto message = serde::from_thrift<wire::Claims>(bytes.buffer().bytes(), kMost);
  Claims claims;
  claims.holder = message.holder;
  claims.owner = message.owner;
  claims.sequence = message.sequence;
  for (const wire::Claim& each : message.claims) {
    Claim& claim = claims.by_id[{claims.owner, std::uint64_t(each.creator), std::uint64_t(each.number)}];
    claim.is_held = each.held;
    if (each.__isset.failure) claim.failure = std::make_shared<const Failure>(Failure::from(each.failure));
  }
  return claims;
}

Bytes Claims::encode() const {
  // So that one claim fits the lowest limit on a message.
  constexpr std::uint64_t kMostReportedBytes = 896;
  wire::Claims message;
  message.holder = holder;
  message.owner = owner;
  message.sequence = sequence;
  for (const auto& [id, claim] : by_id) {
    wire::Claim& each = message.claims.emplace_back();
    each.creator = id.creator;
    each.number = id.number;
    each.held = claim.is_held;
    if (claim.failure) each.__set_failure(claim.failure->to_wire(kMostReportedBytes));
  }
  return Bytes(serde::to_thrift(message));
}

}  // namespace tensorcall::rpc
