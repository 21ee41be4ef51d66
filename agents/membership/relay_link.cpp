#include "agents/membership/relay_link.h"

namespace tensorcall::agents {

RelayLink::RelayLink(const MembershipContext& context, const MemberInfo& relay,
                     const wire::FetchRoster& order, OnRefusal on_refusal) {
  wire::RosterWanted request;
  if (order.__isset.position) request.__set_position(order.position);
  auto on_dialled = [weak = std::weak_ptr(link_), events = context.events, engine = context.rendezvous.engine,
                     request, on_refusal = std::move(on_refusal)](Dialled& dialled) {
    const auto link = weak.lock();
    if (!link) return;
    if (!dialled.result.connection) return on_refusal(describe(dialled.refusals));
    // The other end alone has been told the purpose.
    dialled.result.purpose = Purpose::roster;
    *link = events->open(*engine, std::move(dialled.result));
    send(**link, control(&wire::Control::__set_roster_wanted, request));
  };
  context.relay_dialler.dial(relay, [events = context.events, on_dialled](Dialled dialled) {
    events->post(
        [on_dialled, outcome = std::make_shared<Dialled>(std::move(dialled))] { on_dialled(*outcome); });
  });
}

RelayLink::~RelayLink() {
  if (link()) link()->close("the member needs this relay no more");
}

void ask_coordinator_for_roster(const MembershipContext& context, rpc::Link& to_coordinator,
                                std::int64_t version, const std::string& reason) {
  context.logger().log(LogLevel::info, "asking the coordinator for the roster, as its relay has failed: {}",
                       reason);
  wire::RosterWanted request;
  request.__isset.position = version != 0;
  request.position.since = version;
  send(to_coordinator, control(&wire::Control::__set_roster_wanted, request));
}

}  // namespace tensorcall::agents
