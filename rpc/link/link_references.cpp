// The references that cross a link. Their sender holds them until the receiver has told their owners.

#include "rpc/engine.h"
#include "rpc/link/link.h"

namespace tensorcall::rpc {

void Link::hold_until_acknowledged(serde::Kind acknowledgement, std::uint64_t id,
                                   const MessageReferences& refs) {
  if (!refs.listed.empty()) unacknowledged_[{acknowledgement, id}] = refs.listed;
}

// The last copy of a receipt may go under any link's lock.
detail::Ref<MessageReferences> Link::unload(serde::Kind acknowledgement, const serde::Preamble& preamble,
                                            const Frame& frame) {
  if (control_.on_message) throw SerializationError("the peer sent references on a control connection");
  const auto acknowledge = [link = shared_from_this(), acknowledgement,
                            id = preamble.id](const void* /*receipt*/) {
    link->engine_->scheduler().post_urgent(detail::make_task([link, acknowledgement, id] {
      link->locked([&] {
        if (link->connection_) link->notify(acknowledgement, id);
      });
    }));
  };
  return MessageReferences::unload(engine_->references(), preamble, frame, engine_->intake().limits,
                                   [&] { return Receipt(this, acknowledge); });
}

void Link::hand_over_unacknowledged() {
  for (auto& [message, references] : std::exchange(unacknowledged_, {}))
    engine_->references().hold_for(peer_incarnation_, std::move(references));
}

}  // namespace tensorcall::rpc
