#include "rpc/link/sent_references.h"

#include "rpc/engine.h"
#include "rpc/link/link.h"

namespace tensorcall::rpc {

void SentReferences::on_close() {
  for (auto& [message, references] : std::exchange(held_, {}))
    link_.engine().references().hold_for(link_.peer_incarnation(), std::move(references));
}

// The last copy of an acknowledgement may go under any link's lock.
detail::Ref<MessageReferences> SentReferences::receive(serde::Kind acknowledgement,
                                                       const serde::Preamble& preamble, const Frame& frame) {
  if (link_.is_for_control()) throw SerializationError("the peer sent references on a control connection");
  const auto make_ack = [&] {
    const std::uint64_t id = preamble.kind == serde::Kind::item ? serde::item_id(preamble) : preamble.id;
    return Acknowledgement(this, [link = link_.shared_from_this(), acknowledgement, id](const void* /*ack*/) {
      link->engine().scheduler().post_urgent(detail::make_task([link, acknowledgement, id] {
        link->locked([&] {
          if (link->connection()) link->notify(acknowledgement, id);
        });
      }));
    });
  };
  Engine& engine = link_.engine();
  return MessageReferences::decode(engine.references(), preamble, frame, engine.intake().limits,
                                   std::cref(make_ack));
}

}  // namespace tensorcall::rpc
